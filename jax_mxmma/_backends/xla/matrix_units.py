"""Products in plain JAX operations for TPUs and NVIDIA GPUs: one expansion, and one product.

Their matrix units multiply bfloat16. An operand that is not exact in it becomes a sum of terms that
are. FP8 is expanded too, since XLA may keep only 14 bits of a sum of FP8 products, whatever
precision is asked for.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import bands, decoding, grouped, packing, products, scaling
from jax_mxmma._core.formats import (
    BF16,
    E8M0_BIAS,
    E8M0_NAN,
    PLAIN_FORMATS,
    U8,
    Format,
    Scaling,
    parts_among,
)
from jax_mxmma._core.products import Epilogue, Matmul, Product, TransposedMatmul

# Weights are expanded this many at a time, which is 512 MiB for each term.
PANEL_ELEMENTS = 1 << 28
# Scales within so many powers of two of 1 leave every value, and every product, a normal number.
_ORDINARY_EXPONENT = 48
# A library may split a sum with few results, and add its parts in the result's type.
_NEVER_SPLIT = 1 << 22
# Each term is raised by so many more bits than the one before. It stays below its value, and a
# small one keeps its bits.
_TERM_BITS = 7
# No sum of so many products of 8-bit integers overflows, which some units would saturate.
_INTEGER_CHAIN = 1 << 16


# An operand is the sum of `terms[i] * 2**(-7 * i)`. They hold its share of a global scale.
Terms = list[jax.Array]
Expand = Callable[[Arrays, str, Format], Terms]
# A higher precision, which a caller may have made the default, would add nothing to bfloat16.
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.DEFAULT)


def matmul(problem: Matmul, buffers: Arrays, config: object = None) -> Arrays:
    if problem.a.is_plain_integer:
        return {"out": products.by_panels(problem, buffers, PANEL_ELEMENTS, _integer_sums(problem))}
    formats = {"a": problem.a, "b": problem.b}
    doubts = [_has_extreme_scale(buffers, *x) for x in formats.items() if x[1].has_wide_range]
    as_they_are = functools.partial(multiply, problem, expand)
    shifted = functools.partial(_multiply_shifted, problem)
    if not doubts:
        return {"out": as_they_are(buffers)}
    return {"out": lax.cond(jnp.stack(doubts).any(), shifted, as_they_are, buffers)}


def transposed_matmul(problem: TransposedMatmul, buffers: Arrays, config: object = None) -> Arrays:
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        b_terms = lax.optimization_barrier(terms(b, problem.b))
        return _sums(terms(a, PLAIN_FORMATS[a.dtype.name]), [x.mT for x in b_terms])

    return {"out": products.across_panels(problem, buffers, PANEL_ELEMENTS, product, _split)}


def multiply(problem: Matmul, expand: Expand, buffers: Arrays) -> jax.Array:
    def stored(buffers: Arrays, name: str, format: Format) -> Terms:
        """Fused into the product, an expansion would be repeated for each tile of the result."""
        expanded = expand(buffers, name, format)
        is_as_given = expanded[0] is buffers[name]
        return expanded if is_as_given else lax.optimization_barrier(expanded)

    a = stored(buffers, "a", problem.a)
    is_bare = problem.epilogue == Epilogue() and problem.out == BF16

    def sums(panel: Arrays) -> jax.Array:
        b = stored(panel, "b", problem.b)
        if is_bare and _may_round(problem, a, b):
            return _matmul(a[0], b[0].mT)
        out = _sums(a, b)
        return math.prod((_split(x)[1] for x in bands.global_scales(panel)), start=out)

    return products.by_panels(problem, buffers, PANEL_ELEMENTS, sums)


def multiply_across(
    problem: TransposedMatmul,
    expand: Callable[[Arrays], tuple[list[jax.Array], jax.Array | None]],
    buffers: Arrays,
) -> jax.Array:
    """`expand` gives the terms of a panel of `b`, and any factor that their sums still lack."""

    def sums(panel: Arrays) -> jax.Array:
        a = stored_terms(panel["a"])
        b, factor = expand(panel)
        is_bare = factor is None and problem.out == BF16 and a[0].shape[-1] == problem.n
        if is_bare and _may_round(problem, a, b):
            return _matmul(a[0], b[0])
        out = _sums(a, [x.mT for x in b])
        return out if factor is None else out * factor

    def stored_terms(a: jax.Array) -> list[jax.Array]:
        return [a] if problem.a.element == BF16 else lax.optimization_barrier(terms(a, problem.a))

    def add_panel(out: jax.Array, start: jax.Array | int, rows: int) -> jax.Array:
        more = sums(products.panel_of(problem, buffers, start, rows))
        return more if rows == problem.n else out + more

    out = jnp.zeros(problem.outputs["out"].shape, jnp.float32)
    return products.fold_panels(add_panel, out, problem, PANEL_ELEMENTS).astype(problem.out.dtype)


def _may_round(problem: Product, a: list[jax.Array], b: list[jax.Array]) -> bool:
    """Whether one product of those terms is the result, and the library may round it itself."""
    return len(a) == len(b) == 1 and math.prod(problem.outputs["out"].shape) >= _NEVER_SPLIT


def expand(buffers: Arrays, name: str, format: Format) -> Terms:
    """An operand's terms. They are right unless it has an extreme scale."""
    parts = parts_among(buffers, name, format)
    if format.scale:
        blocks, exponents = decoding.factor_blocks(parts, format)
        values = packing.merge_last(blocks * packing.power_of_two(jnp.clip(exponents, -127, 127)))
    else:
        values = decoding.values(parts, format)
    if (scale := buffers.get(f"{name}_global_scale")) is not None:
        values *= _split(scale.view(jnp.float32))[0]
    if (index := buffers.get(f"{name}_index")) is not None:
        values = decoding.densify(values, index)
    elif format.element == BF16:
        return [buffers[name]]
    return terms(values, format)


def terms(values: jax.Array, format: Format) -> list[jax.Array]:
    """Terms that add up to a plain operand exactly, and to one with wide scales within 2^-16."""
    found = []
    for _ in range(format.bfloat16_terms - 1):
        bits = values.astype(jnp.float32).view(jnp.int32)
        is_finite = packing.magnitude_bits(bits) < packing.INFINITY_BITS
        found.append(jnp.where(is_finite, packing.from_bits(bits & -(1 << 16)), values))
        # What is left is worked out in integers, since it may be subnormal before it is raised.
        binade = packing.from_bits(bits & -(1 << packing.MANTISSA_BITS))
        fraction = (bits & 0xFFFF).astype(jnp.float32) * 2.0 ** (_TERM_BITS - packing.MANTISSA_BITS)
        values = jnp.where(is_finite, fraction * binade, 0)
    return [x.astype(jnp.bfloat16) for x in (*found, values)]


def add_terms(sums: list[jax.Array]) -> jax.Array:
    """Adds the products of each term. Later terms may be zeros, which an infinity made NaN."""
    total = functools.reduce(lambda rest, x: x + rest * 2.0**-_TERM_BITS, reversed(sums))
    return total if len(sums) == 1 else jnp.where(jnp.isinf(sums[0]), sums[0], total)


def _sums(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
    """`a @ b.mT` in float32, less the products of terms that are below 2^-21 of it."""

    def times(a: list[jax.Array], b: jax.Array) -> jax.Array:
        sums = _matmul(jnp.stack(a), b.mT[None], preferred_element_type=jnp.float32)
        return add_terms([*jnp.unstack(sums)])

    return add_terms([times(a[: 3 - i], term) for i, term in enumerate(b)])


def _split(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A global scale's share for its values, which stay exact in bfloat16, and the rest."""
    exponent = packing.exponent_of(packing.magnitude_bits(scale))
    exponent = jnp.clip(exponent, -products.LARGEST_SHARE, products.LARGEST_SHARE)
    return packing.power_of_two(exponent), scale * packing.power_of_two(-exponent)


def _multiply_shifted(problem: Matmul, buffers: Arrays) -> jax.Array:
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return _sums(*lax.optimization_barrier((terms(a, problem.a), terms(b, problem.b))))

    sums = bands.multiplier(problem, buffers, product)
    return products.by_panels(problem, buffers, PANEL_ELEMENTS, sums)


def _has_extreme_scale(buffers: Arrays, name: str, format: Format) -> jax.Array:
    """The scale of a block of zeros does not count."""
    scales = scaling.of(format, parts_among(buffers, name, format))
    if format.scaling is Scaling.POWER_OF_TWO:
        size, exponent = format.row_bytes(format.block), scales.bits.astype(jnp.int32) - E8M0_BIAS
        data = packing.pad_last(buffers[name].view(jnp.uint8), exponent.shape[-1] * size)
        counts = (scales.bits != E8M0_NAN) & packing.split_last(data, size).any(-1)
    else:
        bits = packing.magnitude_bits(scales.floats)
        exponent = packing.exponent_of(bits)
        counts = (bits > 0) & (bits < packing.INFINITY_BITS)
    return jnp.any(counts & (abs(exponent) > _ORDINARY_EXPONENT))


def _integer_sums(problem: Matmul) -> Callable[[Arrays], jax.Array]:
    """The units multiply int8, so uint8 is 128 less, and that share is added afterwards."""
    a_offset, b_offset = (128 * (x.element == U8) for x in (problem.a, problem.b))

    def sums(panel: Arrays) -> jax.Array:
        a = packing.decode(panel["a"], problem.a.element) - a_offset
        b = packing.decode(panel["b"], problem.b.element)
        b = decoding.densify(b, panel["b_index"]) if problem.sparse else b
        left, right = lax.optimization_barrier((jnp.int8(a), jnp.int8(b - b_offset)))
        total = a_offset * b.sum(-1, jnp.int32)[..., None, :]
        total += b_offset * a.sum(-1, jnp.int32)[..., None]
        for start in range(0, problem.k, _INTEGER_CHAIN):
            x, y = (each[..., start : start + _INTEGER_CHAIN] for each in (left, right))
            total += _matmul(x, y.mT, preferred_element_type=jnp.int32)
        return total

    return sums


DENSE = grouped.DenseProducts(matmul, transposed_matmul, tile_rows=4096, is_on_a_device=True)
