# The `lint` extra in pyproject.toml has these tools' versions. CI runs the same hooks.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cc|h|cuh)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
