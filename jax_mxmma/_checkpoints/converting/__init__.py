"""The steps of `jax-mxmma convert`: choose the weights, then read, quantise and write in turn."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tqdm

from jax_mxmma._calibration.report import ModelReport
from jax_mxmma._checkpoints import loading, placing
from jax_mxmma._checkpoints.converting import choosing, rounding
from jax_mxmma._checkpoints.exporting import checking, model_folder, schemes
from jax_mxmma._checkpoints.exporting.model import ExportedModel
from jax_mxmma._checkpoints.exporting.source import config_of, files_of
from jax_mxmma._checkpoints.snapshot import Snapshot
from jax_mxmma._checkpoints.tensors import Pending
from jax_mxmma._core.formats import Format
from jax_mxmma._core.names import select


def convert(
    source: Path,
    folder: Path,
    format: Format,
    *,
    match: Sequence[str],
    linear: Sequence[str],
    round_inputs: bool,
    swizzled: bool | None,
    overwrite: bool,
) -> ModelReport:
    config, copies = config_of(source), files_of(source)
    if folder.resolve() in {source.resolve(), *(x.resolve().parent for x in source.iterdir())}:
        raise ValueError(f"FOLDER is {folder}, which holds the source's files; expected another")
    model_folder.check(folder, overwrite, copies)

    with Snapshot() as snapshot:
        items, sizes = loading.find_items(snapshot, source, swizzled=swizzled)
        items = choosing.without_activation_scales(items)
        alone = select(items, linear, "--linear", "tensor")
        plan = choosing.plan(items, format, config, match, alone)
        report = ModelReport()
        report.left_alone = plan.left_alone
        if not plan.axes:
            raise ValueError(f"{source} has no weight that servers take in {format}:\n{report}")
        kept = {name for name, x in items.items() if _stays_packed(name, x, plan, format)}
        for name in kept & plan.axes.keys():
            report.left_alone[name] = f"it is in {format.family} already"
        axes = {name: axis for name, axis in plan.axes.items() if name not in kept}
        shapes = {name: x.shape for name, x in items.items()}
        model = ExportedModel(shapes, {*kept, *axes}, config, alone, round_inputs)

        def converted(module: list[str]) -> dict[str, Any]:
            tensors = {name: placing.reader(name, items[name], None)() for name in module}
            chosen = {name: axes[name] for name in module if name in axes}
            packed, rows = rounding.quantize_module(tensors, chosen, format)
            report.update(rows)
            bar.update(sum(sizes[name] for name in module))
            plain = tensors.keys() - kept - packed.keys()
            return tensors | packed | {name: rounding.as_floats(tensors[name]) for name in plain}

        def layers() -> Iterator[Mapping[str, np.ndarray]]:
            for modules in choosing.parts([*items], plan.roles):
                part = {name: x for module in modules for name, x in converted(module).items()}
                checking.check_arrays(part)
                yield from model.store(part)
            snapshot.check_unwritten()

        total = sum(sizes[name] for name in items)
        with tqdm.tqdm(desc="Converting", total=total, unit="B", unit_scale=True) as bar:
            model_folder.write(folder, layers(), model.config, overwrite, copies)
    return report


def _stays_packed(name: str, item: Pending, plan: choosing.ConversionPlan, format: Format) -> bool:
    """Whether the source's codes are written as they are, which rounds nothing again."""
    own = item.format
    if not own or own.family not in schemes.FORMATS or own.has_offset:
        return False
    if name in plan.axes:
        return own.family == format.family
    return plan.left_alone.get(name) == choosing.UNMATCHED
