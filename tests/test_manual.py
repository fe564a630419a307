"""The manual's code runs, and its links lead somewhere."""

import pathlib
import re
import runpy
import sys

import pytest

import jax_mxmma

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def needs_flax(page):
    return any(re.search(r"import nnx|(from|import) flax", code) for code in snippets(page))


def as_case(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.flax] if needs_flax(page) else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if snippets(page)])
def test_snippets_run(page, tmp_path, monkeypatch):
    if needs_flax(page):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(snippets(page)))
    runpy.run_path(str(script), run_name="__main__")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_exist():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


@pytest.mark.flax
def test_api_page_is_that_of_the_docstrings():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    text = (ROOT / "docs/api.md").read_text()
    written = runpy.run_path(str(ROOT / "docs/write_api.py"))["page"]()
    assert text == written, "run python docs/write_api.py"
    assert [name for name in jax_mxmma.__all__ if f"### `{name}`" not in text] == []


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) <= 14_000


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_demo(monkeypatch, capsys):
    run_example("demo.py", monkeypatch)
    errors = dict(re.findall(r"^(\w+) +[\d.]+ +([\d.]+)%", capsys.readouterr().out, re.M))
    assert len(errors) == 8 and 1 < float(errors["mxfp8_e4m3"]) < float(errors["mxfp4"]) < 15


@pytest.mark.flax
@pytest.mark.optimised
def test_flax_example_learns(monkeypatch, capsys, tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    plot = tmp_path / "loss.png"
    run_example("train.py", monkeypatch, "--steps=30", "--recipes=mxfp8", f"--plot={plot}")
    (loss,) = re.findall(r"held-out loss ([\d.]+)", capsys.readouterr().out)
    assert float(loss) < 3.3  # Guessing among 256 bytes gives 5.55.
    assert plot.read_bytes().startswith(b"\x89PNG")
