"""`quantized` reads weights packed, whatever a function does on the way to their products."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models.served import assert_close, check, expanded, normal, scratch_bytes, weight

import jax_mxmma as mx

IDS = np.array([[2, 0], [1, 1], [3, 2]])
SIZES = np.array([1, 0, 2, 0])


def case(shape, axis, fn, *, in_place=True):
    return shape, axis, fn, in_place


def wide(x, *shape):
    return jnp.resize(x, shape)


# Each is a function of a weight, an input `[3, 128]` and `IDS`.
USES = {
    "kernel": case((128, 256), 0, lambda w, x, i: x @ w),
    "transposed": case((256, 128), 1, lambda w, x, i: x[None] @ w.T.astype(jnp.float32)),
    "on the left": case((256, 128), 1, lambda w, x, i: jax.vmap(lambda x: w @ x)(x)),
    "vector": case((256, 128), 1, lambda w, x, i: w @ x[0]),
    "short block": case((100, 256), 0, lambda w, x, i: x[:, :100] @ w, in_place=False),
    "heads out": case((128, 4, 64), 0, lambda w, x, i: jnp.einsum("td,dhk->htk", x, w)),
    "heads in": case((2, 64, 256), (0, 1), lambda w, x, i: jnp.tensordot(x.reshape(3, 2, 64), w)),
    "each head in": case((2, 64, 256), 1, lambda w, x, i: jnp.tensordot(x.reshape(3, 2, 64), w)),
    "reshaped in": case(
        (128, 256),
        0,
        lambda w, x, i: jnp.einsum("tkh,hkd->td", x.reshape(3, 16, 8), w.reshape(8, 16, 256)),
    ),
    "fused": case((128, 384), 0, lambda w, x, i: [x @ part for part in jnp.split(w, 3, 1)]),
    "unstacked": case((2, 128, 256), 1, lambda w, x, i: [x @ layer for layer in w]),
    "some rows": case((128, 256), 0, lambda w, x, i: x @ w[:, 3:200], in_place=False),
    "interleaved": case((128, 256), 0, lambda w, x, i: x @ w[:, 1::2], in_place=False),
    "some blocks": case((384, 96), 0, lambda w, x, i: x @ w[128:256], in_place=False),
    "chosen blocks": case(
        (512, 96), 0, lambda w, x, i: x @ w.reshape(4, 128, 96)[i[0, 0]], in_place=False
    ),
    "window": case(
        (256, 128), 1, lambda w, x, i: x @ lax.dynamic_slice_in_dim(w, i[0, 0] * 99, 64).T
    ),
    "embedding": case((512, 128), 1, lambda w, x, i: (w[i - 1], w[i[0, 0]], x @ w.T)),
    "out of bounds": case((512, 128), 1, lambda w, x, i: jnp.take(w, i * 200, axis=0)),
    "columns": case((128, 512), 0, lambda w, x, i: w[:, i]),
    "layer": case((4, 128, 256), 1, lambda w, x, i: x @ w[i[0, 0] + 5] + x @ w[1]),
    "layer's rows": case((4, 256, 128), 2, lambda w, x, i: w[i[0, 0]][i] + w[i, i + 7]),
    "chosen experts": case((4, 128, 256), 1, lambda w, x, i: jnp.einsum("td,tkdf->tkf", x, w[i])),
    "summed experts": case(
        (4, 128, 256), 1, lambda w, x, i: jnp.einsum("tkd,tkdf->tf", wide(x, 3, 2, 128), w[i])
    ),
    "mapped experts": case(
        (4, 256, 128), 2, lambda w, x, i: jax.vmap(lambda x, i: w[i] @ x)(x, i[:, 0])
    ),
    "missing experts": case(
        (4, 128, 256),
        1,
        lambda w, x, i: jnp.einsum("td,tkdf->tkf", x, jnp.take(w, i + 1, axis=0)),
    ),
    "every expert": case((4, 128, 256), 1, lambda w, x, i: jnp.einsum("td,edf->etf", x, w)),
    "an input each": case((3, 128, 256), 1, lambda w, x, i: jnp.einsum("ed,edf->ef", x, w)),
    "broadcast": case(
        (128, 256), 0, lambda w, x, i: jnp.einsum("td,tdf->tf", x, lax.broadcast(w, [3]))
    ),
    "ragged": case((4, 128, 256), 1, lambda w, x, i: lax.ragged_dot(x, w, SIZES)),
    "layer's ragged": case(
        (3, 4, 256, 128), 3, lambda w, x, i: lax.ragged_dot(x, w[i[0, 0]].mT, SIZES)
    ),
    "mask": case((128, 256), 0, lambda w, x, i: (x > 0) @ w),
    "both packed": case((96, 128), 1, lambda w, x, i: w[:4] @ w.T),
}
FORMATS = ["mxfp4", "nvfp4", "mxfp8", "fp8_row", "fp8_1x128"]


@pytest.mark.parametrize("name", USES)
def test_a_use_reads_the_weight_packed(rng, name, sweep):
    shape, axis, fn, in_place = USES[name]
    turn = [*USES].index(name)
    for format in FORMATS if sweep else [FORMATS[turn % len(FORMATS)]]:
        w = weight(rng, shape, axis, format)
        served = check(fn, w, normal(rng, 3, 128), IDS)
        assert scratch_bytes(served) < np.prod(shape) * (1 if in_place else 2)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_many_rows_do_not_keep_a_sum_for_each_head(rng, format):
    w, x = weight(rng, (16, 32, 256), 1, format), normal(rng, 64, 16, 32)
    served = check(lambda w, x: jnp.tensordot(x, w), w, x)
    assert scratch_bytes(served) < 4 * (64 * 256 * 4)


@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_missing_expert_passes_nan_on_as_its_filling_would(rng, fill):
    def fn(w, x):
        return jnp.einsum("td,tkdf->tkf", x, jnp.take(w, IDS + 1, axis=0, fill_value=fill))

    def with_gradient(f):
        return lambda w, x: (f(w, x.at[2, 0].set(np.nan)), jax.grad(lambda x: f(w, x).sum())(x))

    check(fn, weight(rng, (4, 32, 8), 1), normal(rng, 3, 32), outside=with_gradient)


def random_move(rng, shape):
    """A function that rearranges a view and an array alike."""
    axis, kind = int(rng.integers(len(shape))), rng.integers(5)
    size = shape[axis]
    if kind == 0:
        order = rng.permutation(len(shape)).tolist()
        return lambda x: x.transpose(order)
    if kind == 1:
        part = int(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        return lambda x: x.reshape((*shape[:axis], part, size // part, *shape[axis + 1 :]))
    if kind == 2:
        joined = int(np.prod(shape[axis : axis + 2]))
        return lambda x: x.reshape((*shape[:axis], joined, *shape[axis + 2 :]))
    if kind == 3:
        start, step = int(rng.integers(size)), int(rng.integers(1, 3))
        return lambda x: lax.slice_in_dim(x, start, None, step, axis)
    index, mode = rng.integers(0, size + 1, (2, 3)[: rng.integers(3)]), rng.choice(["fill", "clip"])
    return lambda x: jnp.take(x, index, axis, mode=str(mode), fill_value=0)


@pytest.mark.filterwarnings("ignore::jax_mxmma.ExpansionWarning")
def test_random_chains_of_moves(rng, sweep):
    for _ in range(150 if sweep else 3):
        w = weight(rng, (4, 64, 6), 1, rng.choice(FORMATS))
        x, moves = np.zeros(w.shape), []
        while len(moves) < 4 and x.ndim:
            moves.append(random_move(rng, x.shape))
            x = jax.eval_shape(moves[-1], x)
        contracted = np.flatnonzero(rng.random(x.ndim) < 0.5).tolist()
        other = normal(rng, rng.choice([1, 9]), *(x.shape[axis] for axis in contracted))

        def fn(w, x, moves=moves, contracted=contracted):
            w = functools.reduce(lambda w, move: move(w), moves, w)
            return w + 0, jnp.tensordot(x, w, ([*range(1, x.ndim)], contracted))

        assert_close(*jax.jit(lambda w, x: (mx.quantized(fn)(w, x), fn(expanded(w), x)))(w, other))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda w, x: x @ (w + 1), "operand of add"),
        (lambda w, x: jnp.einsum("mn,kn,k->mk", x, w, x[0], optimize=[(1, 2), (0, 1)]), "batch"),
        (lambda w, x: x[:, :40] @ w[8:48], "blocks, along axis 0, are cut"),
        (lambda w, x: w[IDS], "look-up is along its blocked axis"),
        (lambda w, x: x @ w.astype(jnp.float8_e4m3fn).astype(x.dtype), "cast to float8_e4m3fn"),
    ],
)
def test_another_use_gets_the_values_and_says_where(rng, fn, reason):
    w, x = weight(rng, (64, 64), 0), normal(rng, 2, 64)
    with pytest.warns(mx.ExpansionWarning, match=f"^w is mxfp4.*{reason}") as caught:
        actual = jax.jit(mx.quantized(fn))(w, x)
    assert [(x.filename, x.lineno) for x in caught] == [(__file__, fn.__code__.co_firstlineno)]
    assert_close(actual, fn(expanded(w), x))


@pytest.mark.filterwarnings("error")
def test_a_cast_is_skipped_in_silence_only_if_it_is_exact(rng):
    def fn(w, x):
        w = w.astype(jnp.bfloat16)
        return jnp.dot(x, w.T, preferred_element_type=jnp.float32), w[IDS]

    x = normal(rng, 2, 64, dtype=jnp.bfloat16)
    check(fn, weight(rng, (8, 64), 1), x)
    w = weight(rng, (8, 64), 1, "nvfp4")
    with pytest.warns(mx.SkippedCastWarning, match="cast to bfloat16"):
        product, rows = jax.jit(mx.quantized(fn))(w, x)
    assert_close(product, np.float32(x) @ np.asarray(expanded(w)).T)
    np.testing.assert_array_equal(rows, np.asarray(expanded(w)).astype(jnp.bfloat16)[IDS])


def test_a_weight_has_its_own_type(rng):
    def seen(own, **options):
        params = {"w": weight(rng, (8, 32), 1, dtype=own), "bias": np.zeros(8, np.float16)}
        return mx.quantized(lambda params: params["w"].dtype, **options)(params)

    assert (seen(jnp.bfloat16), seen(jnp.float32)) == (jnp.bfloat16, jnp.float32)
    assert seen(jnp.bfloat16, dtype=jnp.float16) == jnp.float16


def test_a_weight_of_the_wrong_type_is_pointed_out(rng):
    def fn(w, x):
        return lax.scan(lambda x, layer: (x @ layer, None), x, w)[0]

    with pytest.raises(TypeError, match="pass quantized a dtype"):
        mx.quantized(fn)(weight(rng, (2, 32, 32), 1), np.ones(32, jnp.bfloat16))


def test_a_format_rounds_the_activations_that_where_accepts(rng):
    w, x = {name: weight(rng, (64, 8), 0) for name in "ab"}, normal(rng, 2, 64)
    fn = mx.quantized(
        lambda w, x: (x @ w["a"], x @ w["b"]),
        a_format="mxfp8",
        where=lambda product: product.weight_name == "w.a",
    )
    expected = expanded(mx.quantize(x, "mxfp8")) @ expanded(w["a"]), x @ expanded(w["b"])
    assert_close(jax.jit(fn)(w, x), expected)


def test_other_arguments_and_results_pass_as_they_are(rng):
    @dataclasses.dataclass
    class Options:
        repeats: int

    def fn(w, x, options, *, label):
        return {
            "w": w,
            "y": [x @ w] * options.repeats,
            "label": label,
            "q": mx.quantize(x, "mxfp8"),
        }

    w, x = weight(rng, (32, 8), 0), np.ones((2, 32))
    out = mx.quantized(functools.partial(fn, w))(x, Options(2), label="text")
    assert out["w"] is w and out["label"] == "text"
    assert_close([*out["y"], expanded(out["q"])], [x @ expanded(w)] * 2 + [np.float32(x)])


def test_entries_that_fn_puts_in_a_cache_reach_the_caller(rng):
    def fn(w, x, cache):
        cache["layers"][0] = x, x @ w
        cache["layers"].append(2 * x)
        cache["last"] = {"x": x}

    w, x = weight(rng, (32, 8), 0), normal(rng, 2, 32)
    cache = {"layers": [(x, x)]}
    mx.quantized(fn)(w, x, cache)
    assert_close(cache, {"layers": [(x, x @ expanded(w)), 2 * x], "last": {"x": x}})


def test_a_weight_comes_back_packed_only_if_its_moves_cancel(rng):
    w = weight(rng, (2, 32, 32), 1)
    assert isinstance(mx.quantized(lambda w: w.mT.mT)(w), mx.MXArray)
    for move in (lambda w: w.mT, lambda w: jnp.broadcast_to(w[:1], w.shape), lambda w: w[1:]):
        with pytest.warns(mx.ExpansionWarning, match="returns it rearranged"):
            assert_close(mx.quantized(move)(w), move(expanded(w)))


def test_a_mask_that_the_function_is_bound_to_stays_concrete(rng):
    fn = functools.partial(lambda mask, w, x: (x @ w)[:, mask], np.arange(8) % 3 == 0)
    check(fn, weight(rng, (32, 8), 0), normal(rng, 2, 32))


def layer(w, x):
    return x @ w


def scanned_layer(x, w):
    return x @ w, None


def turn(state):
    count, w, x = state
    return count + 1, w, x @ w


def goes_on(state):
    return state[0] < 2


CALLS = {
    "jit": jax.jit(layer),
    "scan": lambda w, x: jax.lax.scan(scanned_layer, x, w[None])[0],
    "while": lambda w, x: jax.lax.while_loop(goes_on, turn, (0, w, x))[2],
    "cond": lambda w, x: jax.lax.cond(x[0, 0] > 0, layer, layer, w, x),
}


@pytest.mark.parametrize("name", CALLS)
def test_outside_jit_a_call_or_a_loop_is_compiled_once(rng, caplog, name):
    fn = mx.quantized(CALLS[name], a_format="mxfp8", where=lambda _: False)
    for is_first in (True, False):
        w, x = weight(rng, (32, 32), 0), normal(rng, 2, 32)
        caplog.clear()
        with jax.log_compiles():
            out = fn(w, x)
        assert ("Compiling" in caplog.text) == is_first
        assert_close(out, CALLS[name](expanded(w), x))


def test_an_array_blocked_along_two_axes(rng, tmp_path):
    joined = weight(rng, (3, 80, 5), 1, "nvfp4")
    q = mx.MXArray(*jax.tree.leaves(joined), format="nvfp4", shape=(3, 4, 20, 5), axis=(1, 2))
    values = np.asarray(expanded(joined)).reshape(3, 4, 20, 5)
    assert (q.shape, q.axis, q.blocked_axes) == (values.shape, 2, (1, 2))
    moved = q.transpose((3, 0, 1, 2))[2]
    np.testing.assert_array_equal(expanded(moved), values[..., 2])
    mx.save(tmp_path / "q.safetensors", {"q": q})
    np.testing.assert_array_equal(expanded(mx.load(tmp_path / "q.safetensors")["q"]), values)
    x, numbers = normal(rng, 2, 4, 20), (((1, 2), (0, 1)), ((), ()))
    assert_close(mx.dot_general(x, q[1], numbers, recipe=mx.Recipe()), np.tensordot(x, values[1]))
    with pytest.raises(ValueError, match=r"blocked axes \(1, 2\) in a row"):
        q.transpose((0, 2, 1, 3))
    with pytest.raises(ValueError, match="expected it to be blocked along one of its last two"):
        x @ q[0]


def test_a_weight_that_is_closed_over_is_pointed_out(rng):
    w = weight(rng, (32, 8), 0)
    with pytest.raises(TypeError, match="not if fn closes over it"):
        mx.quantized(lambda x: jnp.dot(x, w))(np.ones(32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "mxfp4"}, "key is None, but recipe 'mxfp4'"),
        ({"where": bool}, "expected a recipe or an a_format"),
        ({"recipe": "mxfp8", "where": "mlp"}, "where is 'mlp'"),
        ({"a_format": "fp5"}, "a_format is 'fp5'"),
        ({"dtype": int}, "dtype is int32"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.quantized(jnp.dot, **options)
