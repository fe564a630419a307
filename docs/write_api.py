"""Writes api.md from the docstrings. It needs the `flax` extra: python docs/write_api.py"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import jax_mxmma as mx
import jax_mxmma.nnx

PAGE = Path(__file__).with_name("api.md")
GROUPS = {
    "Products": "scaled_matmul grouped_matmul gather_matmul sparse_matmul sparsify densify",
    "Arrays": "quantize dequantize MXArray zeros concatenate",
    "Models": """quantized quantize_model quantize_tree TracedProduct ModelReport WeightReport
        TreeReport TensorReport ExpansionWarning SkippedCastWarning""",
    "Training": "dot_general ragged_dot Recipe ProductRecipe nnx.convert nnx.Linear nnx.DotGeneral",
    "Checkpoints": "load save export",
    "Platforms": "disabled_export_checks UnsupportedError KernelConfig",
}
# Users are given these, and do not make them.
RESULTS = ("Report", "TracedProduct", "Warning", "Error")


class Shown(str):
    """A default that a signature prints as it is."""

    __repr__ = str.__str__


def signature(name: str, value: Any) -> str:
    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | tuple | None):
            default = Shown(getattr(default, "__name__", "..."))
        return parameter.replace(annotation=parameter.empty, default=default)

    is_class = isinstance(value, type)
    parameters = [*inspect.signature(value.__init__ if is_class else value).parameters.values()]
    call = name + str(inspect.Signature([bare(x) for x in parameters if x.name != "self"]))
    return textwrap.fill(call, 100, subsequent_indent="    ")


def markdown(docstring: str) -> str:
    """Makes lists of the indented sections, and one line of each item."""
    text = re.sub(r"\n {4,}", " ", docstring)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M)
    text = re.sub(r"^  ([\w, ]+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^(Returns|Raises):\n(?:  |(?=-))", r"**\1** ", text, flags=re.M)
    return text.replace("** - ", "**\n\n- ").replace("\n  ", " ")


def entry(name: str) -> str:
    value: Any = mx
    for part in name.split("."):
        value = getattr(value, part)
    call = "" if name.endswith(RESULTS) else f"```text\n{signature(name, value)}\n```\n\n"
    text = f"### `{name}`\n\n{call}{markdown(inspect.cleandoc(value.__doc__))}\n"
    if value is mx.MXArray:
        members = {x: y for x, y in vars(value).items() if x[0] != "_" and y.__doc__}
        rows = (f"| `{x}` | {' '.join(y.__doc__.split())} |\n" for x, y in members.items())
        text += "\n| member | meaning |\n|---|---|\n" + "".join(rows)
    return text


def page() -> str:
    parts = [
        "# API\n\nThese names are in `jax_mxmma`; anything under a leading underscore is internal. "
        "`python docs/write_api.py` writes this page from their docstrings.\n"
    ]
    for title, names in GROUPS.items():
        parts += [f"## {title}\n", *map(entry, names.split())]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
