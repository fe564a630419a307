"""The tensors that no producer's reader took. They are arrays, unless they are a weight's codes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from jax_mxmma._checkpoints.companions import guarded
from jax_mxmma._checkpoints.configs import Configs
from jax_mxmma._checkpoints.configured.detecting import KNOWN, PRODUCERS, holds_codes
from jax_mxmma._checkpoints.fp8 import is_fp8
from jax_mxmma._checkpoints.tensors import Entry, Tensor, among, plain, refused
from jax_mxmma._core.formats import I32

# The name of a weight, and of a tensor that shows it to be codes whatever its type.
_FOREIGN = {
    "qweight": {"scales": "GPTQ's or AWQ's"},
    "W_q": {"scale": "HQQ's"},
    "weight": dict.fromkeys(("weight.absmax", "SCB"), "bitsandbytes'"),
}
_SCALE = re.compile("scale|zero|absmax|codebook")
_WEIGHT = re.compile("weight|kernel|codes")


def entries(tensors: Mapping[str, Tensor], configs: Configs) -> Iterator[Entry]:
    scales = defaultdict(list)
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if _SCALE.search(leaf):
            scales[module].append(tensor)
    narrow = []
    for name, tensor in tensors.items():
        if scheme := _scheme(tensor, tensors, scales, configs):
            complaint = f"is in an unsupported scheme, {scheme}; expected a weight of {KNOWN}"
            yield refused(tensor, complaint)
        elif holds_codes(tensor) and (is_fp8(tensor) or name.endswith("weight")):
            narrow.append(plain(tensor))
        else:
            yield plain(tensor)
    # A weight that was only cast to a narrow type is an array, if nothing beside it says more.
    names = {entry.name for entry in narrow}
    yield from guarded(narrow, {name: x for name, x in tensors.items() if name not in names})


def _scheme(
    tensor: Tensor,
    tensors: Mapping[str, Tensor],
    scales: Mapping[str, list[Tensor]],
    configs: Configs,
) -> str | None:
    """What shows that a tensor holds codes, if anything does."""
    module, _, leaf = tensor.name.rpartition(".")
    prefix = tensor.name.removesuffix(leaf)
    if tensor.packed_as:
        return f"the bytes of the type {tensor.packed_as}"
    config = configs.declared
    if holds_codes(tensor) and (config := config or (configs.find() if leaf == "weight" else None)):
        # To the producers that we know, other integers are tables, such as DeepSeek-V4's routes.
        is_table = tensor.dtype == I32.dtype and "weight" not in tensor.name
        if not (is_table and str(config.producer) in PRODUCERS):
            return f"under the method {config.producer!r} that {config.file.name} names"
    for companion, scheme in _FOREIGN.get(leaf, {}).items():
        if (name := prefix + companion) in tensors:
            return f"{scheme}, as {name!r} shows"
    if leaf == "weight" or f"{tensor.name}_scale_inv" in tensors:
        # Other methods leave a `weight_scale` beside floats that they calibrated but never packed.
        leaves = [f"{leaf}_scale_inv", "qscale_weight", "scale_weight"]
        leaves += ["weight_scale"] * bool(config and config.producer == "fp8")
        if found := among(tensors, *(prefix + x for x in leaves)):
            return f"FP8 that has lost its type, as {[*found]} shows"
    if not holds_codes(tensor) or _SCALE.search(leaf):
        return None
    is_byte = tensor.dtype.itemsize == 1
    for scale in (*scales.get(module, ()), *scales.get(tensor.name, ())):
        if _WEIGHT.search(leaf) or scale.name.startswith(tensor.name) or (is_byte and module):
            return f"which no config names, with {scale} beside it"
    return None
