"""2:4 sparsity: `sparsify`, `densify` and `sparse_matmul`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_mxmma._backends.xla import decoding, packing
from jax_mxmma._core.formats import PLAIN_FORMATS
from jax_mxmma._core.problem import K_MULTIPLE, round_up
from jax_mxmma._ops import checks
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rules import sharding
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.product import Options, dense_product
from jax_mxmma._rules.remat import as_dot

_DTYPES = [format.element.dtype for format in PLAIN_FORMATS.values()]
# Positions 0 and 1 in both halves of a byte: hardware wants even padding to have rising positions.
_PADDING_INDEX = 0x44


def sparsify(w: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Keeps the two largest magnitudes of every four along the last axis.

    Ties go to the earlier element, and NaN counts as the largest.

    Returns:
      The kept values, `[..., K / 2]`, and their positions, `uint8` of `[..., ceil(K / 8)]`: two
      bits a value, lowest first, rising within each pair.
    """
    w = checks.array("w", w, min_ndim=1)
    checks.dtype_in("w", w, _DTYPES)
    _check_groups("w", w)
    return _along_rows(_sparsify, w)


def densify(values: ArrayLike, index: ArrayLike) -> jax.Array:
    """The `[..., K]` array that the results of `sparsify` stand for."""
    return _along_rows(
        decoding.densify, *_read_sparse("values", values, "index", index, min_ndim=1)
    )


def sparse_matmul(
    a: ArrayLike,
    b: ArrayLike,
    b_index: ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
    config: KernelConfig | None = None,
) -> jax.Array:
    """`a @ densify(b, b_index).mT`, computed from the kept values.

    Leading dimensions broadcast. Gradients reach `a` and `b`.

    Args:
      a: `[..., M, K]`, dense, with K a multiple of 4.
      b: `[..., N, K / 2]`, two values of every four. `a` and `b` are both floats (float32,
        bfloat16, float16, FP8) or both integers (8 or 4 bits, of either sign).
      b_index: `uint8` of `[..., N, ceil(K / 8)]`, as from `sparsify`.
      preferred_element_type: float32 by default, or int32 for integers.
      implementation: as in `scaled_matmul`.
      config: as in `scaled_matmul`.
    """
    a = checks.array("a", a, min_ndim=2)
    checks.dtype_in("a", a, _DTYPES)
    _check_groups("a", a)
    b, b_index = _read_sparse("b", b, "b_index", b_index, min_ndim=2)
    if a.shape[-1] != 2 * b.shape[-1]:
        raise ValueError(
            f"b has shape {b.shape}; expected {a.shape[-1] // 2} values in a row, half of a's "
            f"K={a.shape[-1]}"
        )
    integer = _is_integer(a)
    if integer != _is_integer(b):
        raise TypeError(f"a is {a.dtype} and b is {b.dtype}; expected two floats or two integers")
    checks.batches_broadcast(a, b)
    checks.backend(implementation, config)
    out = checks.result_element(preferred_element_type, integer)
    return _multiply(a, b, b_index, Options(out, implementation, config))


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _multiply(a: jax.Array, b: jax.Array, index: jax.Array, options: Options) -> jax.Array:
    def run(a: jax.Array, b: jax.Array, index: jax.Array) -> jax.Array:
        k = round_up(a.shape[-1], K_MULTIPLE)
        if a.shape[-1] % 8:
            index = index.at[..., -1].set(index[..., -1] & 0x0F | _PADDING_INDEX & 0xF0)
        index = packing.pad_last(index, k // 8, _PADDING_INDEX)
        values = packing.as_bytes(packing.pad_last(b, k // 2))
        kept = Operand(values, PLAIN_FORMATS[b.dtype.name], index=index)
        return as_dot(dense_product(Operand.plain(a).padded(), kept, options), a, b)

    return sharding.follow_explicit_axes(
        run, (a, b, index), lambda mesh: sharding.product_spec(mesh, a, b)
    )


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _along_rows(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    """Calls `function`. Its results are sharded like the first array where rows divide evenly."""
    labels = sharding.label_blocked(arrays[0].shape, arrays[0].ndim - 1)
    given = [(labels, sharding.explicit_spec(arrays[0]))]

    def out_spec(mesh: AbstractMesh, result: jax.ShapeDtypeStruct) -> PartitionSpec:
        sizes = dict(zip(labels, result.shape, strict=True))
        return sharding.spec_of(labels, sharding.assign_axes(mesh, given, sizes))

    def out_specs(mesh: AbstractMesh) -> Any:
        results = jax.eval_shape(
            function, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        )
        return jax.tree.map(functools.partial(out_spec, mesh), results)

    return sharding.follow_explicit_axes(function, arrays, out_specs)


def _sparsify(w: jax.Array) -> tuple[jax.Array, jax.Array]:
    groups = packing.split_last(lax.stop_gradient(w).astype(jnp.float32), 4)
    sizes = [packing.magnitude_bits(groups[..., i]) for i in range(4)]
    kept = []
    for i, size in enumerate(sizes):
        beaten_by = [x >= size for x in sizes[:i]] + [x > size for x in sizes[i + 1 :]]
        kept.append(sum(x.astype(jnp.int32) for x in beaten_by) < 2)
    first = jnp.where(kept[0], 0, jnp.where(kept[1], 1, 2))
    second = jnp.where(kept[3], 3, jnp.where(kept[2], 2, 1))
    pairs = (first | second << 2).astype(jnp.uint8)
    pairs = packing.pad_last(pairs, round_up(pairs.shape[-1], 2), _PADDING_INDEX & 0x0F)
    index = decoding.in_one_loop(packing.pack(pairs, 4))
    return decoding.select_kept(w, index), index


def _read_sparse(
    name: str, values: object, index_name: str, index: object, min_ndim: int
) -> tuple[jax.Array, jax.Array]:
    values, index = checks.array(name, values, min_ndim), checks.array(index_name, index)
    checks.dtype_in(name, values, _DTYPES)
    checks.dtype_in(index_name, index, [np.uint8])
    if values.shape[-1] % 2:
        raise ValueError(
            f"{name} has shape {values.shape}; expected an even number of values a row"
        )
    expected = (*values.shape[:-1], -(-values.shape[-1] // 4))
    if index.shape != expected:
        raise ValueError(
            f"{index_name} has shape {index.shape}; expected {expected}, two bits for each value "
            f"in {name}"
        )
    return values, index


def _check_groups(name: str, dense: jax.Array) -> None:
    if dense.shape[-1] % 4:
        raise ValueError(f"{name} has K={dense.shape[-1]}; expected a multiple of 4")


def _is_integer(x: jax.Array) -> bool:
    return PLAIN_FORMATS[x.dtype.name].element.is_integer
