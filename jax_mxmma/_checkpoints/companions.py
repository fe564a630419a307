"""The other tensors of a quantised layer. Any that is not known to be harmless rules it out.

Quantisers keep rotations, smoothing factors, offsets and low-rank corrections there, under ever
new names. With one of those, the layer does not compute `x @ weight.T`.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor

# These say how activations and the KV cache are rounded.
ACTIVATION_SCALES = (
    r"(input|output|activation|q|k|v|kv|prob)_(scale|scale_2|scale_ub|global_scale|zero_point|amax)"
    r"|qscale_act|scale_input|_weight_act_per_tensor_scale|\w+_quantizer\._amax"
)
_HARMLESS = re.compile(
    ACTIVATION_SCALES
    + r"""
    | bias | [kv]_bias
    # Models keep these in their routers, embeddings and heads.
    | (e_score_correction|expert)_bias | bias_vl | tid2eid | eoi_embedding | logit_scale
    | (\w*norm\d*|additional_fc|additional_embedding)[._](weight|bias)
    """,
    re.VERBOSE,
)
# Quark moves a layer to `x.layer` or `x.original_module`, and keeps what it adds in `x`.
_WRAPPED = re.compile(r"(.+\.)(?:layer|original_module)\.")
# These are no layers of the model, even if they are quantised themselves.
_LOW_RANK = re.compile("lora|correction")
# A module that has one of these applies it for the layers inside it.
_TRANSFORMS = ("smooth_factor", "input_rotation", "input_prescale", "pre_quant_scale")
# Quark applies this to layers anywhere in the model.
_SHARED = "shared_input_rotation"


def guarded(
    layers: Sequence[Entry], others: Mapping[str, Tensor], has_wrappers: bool = False
) -> Iterator[Entry]:
    """The `layers`, each of which also checks those of the `others` that belong to it."""
    weights = [layer for layer in layers if not layer.owner]
    homes = {prefix: x.name for x in weights for prefix in _prefixes(x.name, has_wrappers)}
    low_rank = {x.name: next(iter(x.parts.values())) for x in weights if _LOW_RANK.search(x.name)}
    beside: dict[str, list[tuple[str, Tensor]]] = defaultdict(list)
    above: dict[str, Tensor] = {}
    for name, tensor in {**others, **low_rank}.items() if homes else ():
        leaf = name.rpartition(".")[2]
        if leaf in _TRANSFORMS or leaf.startswith(_SHARED):
            above[name.removesuffix(leaf) if leaf in _TRANSFORMS else ""] = tensor
        for prefix in _enclosing(name):
            if homes.get(prefix, name) != name:
                beside[homes[prefix]].append((name.removeprefix(prefix), tensor))
                break
    for layer in layers:
        found = beside.get(layer.name, [])
        if above and not layer.owner:
            found = found + [(above[x].name, above[x]) for x in _modules(layer.name) if x in above]
        yield layer._replace(check=functools.partial(_check, layer, found)) if found else layer


def _prefixes(weight: str, has_wrappers: bool) -> list[str]:
    """What the names of a layer's tensors start with."""
    if not f".{weight}".endswith((".weight", "_weight")):
        return [f"{weight}.", f"{weight}_"]
    prefix = weight.removesuffix("weight")
    wrapper = has_wrappers and _WRAPPED.fullmatch(prefix)
    return [prefix, f"{weight}.", *(wrapper.groups() if wrapper else ())]


def _modules(name: str) -> Iterator[str]:
    """The prefixes of the modules that hold a tensor, from the nearest to the model's own."""
    while "." in name:
        name = name.rpartition(".")[0]
        yield f"{name}."
    yield ""


def _enclosing(name: str) -> Iterator[str]:
    """The prefixes of the layers that a tensor may belong to, the nearest first."""
    start, end = name.rfind(".") + 1, len(name)
    while (end := name.rfind("_", start, end)) >= 0:
        yield name[: end + 1]
    yield from filter(None, _modules(name)) if start else [""]


def _check(layer: Entry, companions: Sequence[tuple[str, Tensor]]) -> Pending:
    item = layer.check()
    for role, tensor in companions:
        if not _is_harmless(role, tensor, item):
            raise next(iter(layer.parts.values())).error(
                f"is in an unsupported scheme: {tensor} may change what its layer computes; "
                "expected only its own scales, a bias, and scales of activations or the KV cache"
            )
    return item


def _is_harmless(role: str, tensor: Tensor, weight: Pending) -> bool:
    if role == "weight_shape":
        return tensor.read().tolist() == list(weight.shape)
    # A factor for each input is a smoothing, whatever it is called.
    if role == "input_scale" and len(weight.shape) == 2 and weight.shape[1] > 1:
        return tensor.shape[-1:] != weight.shape[1:]
    return bool(_HARMLESS.fullmatch(role))
