"""Adding or removing an axis of the leaves gives the right array, or one that raises."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import random_plain

import jax_mxmma as mx

LOST = "its blocked axis or a later one"
CUBE, UNEVEN = (32, 32, 32), (3, 32, 5)
eager_or_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
quantize_columns = functools.partial(mx.quantize, format="mxfp4", axis=0)


def stack(rng, shape):
    q = mx.quantize(random_plain(rng, "float32", shape), "mxfp4", axis=1)
    return q, np.asarray(mx.dequantize(q))


def test_mapping_over_the_blocked_axis_raises():
    q = mx.quantize(jnp.ones((32, 32)), "mxfp8", axis=0)
    with pytest.raises(ValueError, match=LOST):
        jax.vmap(mx.dequantize)(q)
    with pytest.raises(ValueError, match=LOST):
        jax.lax.map(mx.dequantize, q)


@eager_or_jit
@pytest.mark.parametrize("shape", [CUBE, UNEVEN])
def test_vmap_and_scan_take_leading_axes_whatever_their_size(rng, shape, wrap):
    q, values = stack(rng, shape)
    np.testing.assert_array_equal(wrap(jax.vmap(mx.dequantize))(q), values)
    np.testing.assert_array_equal(wrap(lambda q: jax.lax.map(mx.dequantize, q))(q), values)
    np.testing.assert_array_equal(
        mx.dequantize(wrap(lambda q: jax.lax.map(lambda q: q, q))(q)), values
    )
    by_column = wrap(jax.vmap(mx.dequantize, 1))(q.mT)
    np.testing.assert_array_equal(by_column, values.transpose(2, 0, 1))
    with pytest.raises(ValueError, match=LOST):
        wrap(jax.vmap(wrap(mx.dequantize), 1))(q)


@eager_or_jit
@pytest.mark.parametrize("shape", [CUBE, UNEVEN])
def test_adding_or_taking_a_later_axis_raises(rng, shape, wrap):
    q, x = stack(rng, shape)
    for mistake in (
        lambda q: jax.vmap(quantize_columns, out_axes=1)(x),
        lambda q: jax.vmap(lambda q: q, out_axes=1)(q),
        lambda q: jax.vmap(lambda: q[0], out_axes=1, axis_size=len(x))(),
        lambda q: jax.tree.map(lambda leaf: leaf[:, 0], q),
        lambda q: jax.tree.map(lambda leaf: leaf[None, :, :, None], q),
        lambda q: jax.tree.map(lambda *x: jnp.stack(x, 1), *[q[0]] * len(x)),
        lambda q: jax.vmap(lambda i: jax.tree.map(lambda x: x[:, i], q))(jnp.arange(len(x))),
    ):
        with pytest.raises(ValueError, match=LOST):
            mx.dequantize(wrap(mistake)(q))


@eager_or_jit
def test_leading_axes_come_and_go_where_sizes_tell(rng, wrap):
    q, x = stack(rng, (6, 32, 5))
    for change, expected in (
        (lambda q: jax.vmap(quantize_columns)(x), x),
        (lambda q: jax.tree.map(lambda leaf: leaf[2], q), x[2]),
        (lambda q: jax.tree.map(lambda *x: jnp.stack(x), q[4], q[1]), x[[4, 1]]),
        (lambda q: jax.tree.map(lambda x: x.reshape(2, 3, 5, -1), q), x.reshape(2, 3, 32, 5)),
        (lambda q: jax.tree.map(lambda x: x[:, 1:3], q), x[..., 1:3]),
    ):
        np.testing.assert_array_equal(mx.dequantize(wrap(change)(q)), expected)


def test_no_axis_of_any_size_is_misnamed(rng):
    """Removing a leaf's axis either removes that axis of the array, or raises."""
    outcomes = set()
    for rows, axis in itertools.product(itertools.product((1, 2), repeat=3), range(4)):
        shape = (*rows[:axis], 32, *rows[axis:])
        q = jax.eval_shape(lambda x, i=axis: mx.quantize(x, "mxfp4", axis=i), jnp.zeros(shape))
        q = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), q)
        for taken in range(3):
            smaller = jax.tree.map(lambda x, i=taken: x.take(0, i), q)
            try:
                found = smaller.shape, smaller.axis
            except ValueError:
                outcomes.add("raised")
                assert axis < 3
                continue
            outcomes.add("kept")
            assert found == (
                tuple(np.delete(shape, taken + (taken >= axis))),
                axis - (taken < axis),
            )
    assert outcomes == {"raised", "kept"}
