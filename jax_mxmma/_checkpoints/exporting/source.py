"""What an export takes from the folder of the model that it was made from."""

from pathlib import Path
from typing import Any

from jax_mxmma._checkpoints.errors import interpreting
from jax_mxmma._checkpoints.nesting import parse_json

# What turns a prompt into a model's inputs, and its outputs into text.
PROCESSING = (
    *("tokenizer*.json", "tokenizer.model*", "tekken.json", "*.model", "*.spm", "*.tiktoken"),
    *("vocab*.json", "vocab.txt", "merges.txt", "bpe.codes", "normalizer.json"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template*"),
    *("generation_config.json", "*processor_config.json"),
)
# A config may name the model's own code, which is copied and never run.
CODE_AND_TERMS = ("*.py", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*")


def config_of(source: Path) -> dict[str, Any]:
    if not (file := source / "config.json").is_file():
        raise FileNotFoundError(f"source is {source}; expected a model folder with a config.json")
    with interpreting(file, "the config"):
        return {**parse_json(file.read_bytes())}


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [x for x in sorted(folder.iterdir()) if any(map(x.match, patterns)) and not x.is_dir()]


def files_of(source: Path) -> list[Path]:
    """Those that an export needs a copy of."""
    if not source.is_dir():
        raise FileNotFoundError(f"source is {source}; expected a model folder")
    files = matching(source, PROCESSING + CODE_AND_TERMS)
    for file in files:
        # A downloaded link could otherwise put any file of the user's into a published model.
        real = file.resolve(strict=True)
        is_own = real.is_relative_to(source.resolve()) or "blobs" in real.parts
        if not real.is_file() or not (is_own or real.name == file.name):
            raise PermissionError(
                f"source has {file.name}, which leads to {real}; expected an ordinary file in the "
                "folder or in Hugging Face's cache. Put a copy in the link's place"
            )
    return files
