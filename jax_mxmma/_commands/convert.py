"""Quantises a Hugging Face model into a folder that vLLM, SGLang and transformers read."""

import argparse
import collections
import dataclasses
import functools
import re
from pathlib import Path

from jax_mxmma._calibration.report import ModelReport
from jax_mxmma._checkpoints.arguments import require
from jax_mxmma._checkpoints.converting import convert
from jax_mxmma._checkpoints.exporting import model_folder, schemes
from jax_mxmma._checkpoints.exporting.source import CODE_AND_TERMS, PROCESSING
from jax_mxmma._core.formats import scaled_format
from jax_mxmma._core.messages import one_of
from jax_mxmma._ops.tree import TensorReport

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a model folder, plain or quantised, or a name on the Hub")
    add("folder", metavar="FOLDER", type=Path, help="the folder to write")
    add("--format", required=True, help="such as nvfp4, mxfp4, fp8_row or int4_1x128")
    patterns = functools.partial(add, action="append", default=[], metavar="PATTERN")
    patterns("--match", help="quantise only these weights, such as '*.mlp.*'")
    patterns("--linear", help="ordinary linear layers whose names leave that in doubt")
    add("--round-inputs", action="store_true", help="have servers round 8-bit layers' inputs")
    add(
        "--swizzled",
        action=argparse.BooleanOptionalAction,
        help="whether a ModelOpt source has its scales in cuBLAS's order",
    )
    add("--overwrite", action="store_true", help="replace the model in FOLDER")


def run(arguments: argparse.Namespace) -> int:
    require("convert", "safetensors")
    format = scaled_format(arguments.format)
    one_of("--format", format.family, schemes.FORMATS)
    try:
        model_folder.check(arguments.folder, arguments.overwrite, [])  # Before any download.
        report = convert(
            _find(arguments.source),
            arguments.folder,
            format,
            match=arguments.match,
            linear=arguments.linear,
            round_inputs=arguments.round_inputs,
            swizzled=arguments.swizzled,
            overwrite=arguments.overwrite,
        )
    except (FileExistsError, TypeError, ValueError) as error:
        raise ValueError(_with_flags(str(error))) from error
    print(_by_pattern(report), f"Wrote {arguments.folder}", sep="\n")
    return 0


def _find(source: str) -> Path:
    """The folder of that name, or else the Hub's model, with only the files that are needed."""
    if Path(source).exists() or not _HUB_NAME.fullmatch(source):
        return Path(source)
    require("convert", "huggingface_hub")
    import huggingface_hub

    files = ["*.safetensors", "*.json", *PROCESSING, *CODE_AND_TERMS]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                source, allow_patterns=files, ignore_patterns=["*/*", "consolidated*"]
            )
        )
    except OSError as error:
        raise FileNotFoundError(
            f"SOURCE is {source}; expected a folder, or a model that the Hub gives: {error}"
        ) from error


def _with_flags(message: str) -> str:
    """The advice of `load` and `export`, in this command's terms."""
    message = message.replace("overwrite=True", "--overwrite").replace("linear=", "--linear ")
    return message.replace("swizzled=True", "--swizzled").replace("swizzled=False", "--no-swizzled")


def _by_pattern(report: ModelReport) -> ModelReport:
    """One row for all the blocks and experts, with the worst of their errors."""
    alike = collections.defaultdict(list)
    for name, row in report.items():
        alike[_NUMBER.sub("*", name)].append(row)
    short = ModelReport()
    short.left_alone = {_NUMBER.sub("*", name): why for name, why in report.left_alone.items()}
    for name, rows in alike.items():
        before, after, relative, largest = zip(*map(dataclasses.astuple, rows), strict=True)
        short[name] = TensorReport(sum(before), sum(after), max(relative), max(largest))
    return short
