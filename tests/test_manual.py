"""The manual's code runs, and its links lead somewhere."""

import pathlib
import re
import runpy
import sys

import pytest

import jax_mxmma

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def needs_flax(page):
    return any(re.search(r"import nnx|(from|import) flax", code) for code in snippets(page))


# CI picks the tests that need Flax by their names.
@pytest.mark.parametrize(
    "page", [*filter(snippets, PAGES)], ids=lambda page: page.name + "-flax" * needs_flax(page)
)
def test_snippets_run(page, tmp_path, monkeypatch):
    if needs_flax(page):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page)))
    runpy.run_path(str(script), run_name="__main__")


def test_links_exist():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_api_page_names_everything_public():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in jax_mxmma.__all__ if f"`{name}`" not in text] == []


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_demo(monkeypatch, capsys):
    run_example("demo.py", monkeypatch)
    errors = dict(re.findall(r"^(\w+) +[\d.]+ +([\d.]+)%", capsys.readouterr().out, re.M))
    assert len(errors) == 8 and 1 < float(errors["mxfp8_e4m3"]) < float(errors["mxfp4"]) < 15


def test_flax_example_learns(monkeypatch, capsys, tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    plot = tmp_path / "loss.png"
    run_example("train.py", monkeypatch, "--steps=30", "--recipes=mxfp8", f"--plot={plot}")
    (loss,) = re.findall(r"held-out loss ([\d.]+)", capsys.readouterr().out)
    assert float(loss) < 3.3  # Guessing among 256 bytes gives 5.55.
    assert plot.read_bytes().startswith(b"\x89PNG")
