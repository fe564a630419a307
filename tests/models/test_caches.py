"""An unedited model keeps its cache packed, and gets what it would from rounded rows."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from models.served import assert_close, expanded, is_packed, normal, weight

import jax_mxmma as mx

pytestmark = pytest.mark.filterwarnings("error::jax_mxmma.ExpansionWarning")
BATCH, LENGTH, HEADS, SIZE = SHAPE = 2, 6, 3, 64
AT = np.int32([4, 1])


def rounded(x, format):
    return mx.dequantize(mx.quantize(x[..., None, :], format))[..., 0, :]


def check(fn, cache, new, *rest, outside=lambda f: f):
    """Every result is packed, with just the values that `fn` gives on rows that were rounded."""
    actual = jax.jit(outside(mx.quantized(fn)))(cache, new, *rest)
    assert all(map(is_packed, jax.tree.leaves(actual, is_packed)))

    def plain(cache, new, *rest):
        return outside(fn)(expanded(cache), rounded(new, cache.format), *rest)

    jax.tree.map(np.testing.assert_array_equal, expanded(actual), jax.jit(plain)(cache, new, *rest))
    return actual


def put(c, new, at):
    return lax.dynamic_update_slice_in_dim(c, new[:, None], at, 1)


def put_one(c, new, at):
    return lax.dynamic_update_slice_in_dim(c, new[None], at, 0)


def until(c, new, end, write=put):
    return lax.while_loop(
        lambda s: s[0] < end, lambda s: (s[0] + 1, write(s[1], new, s[0])), (0, c)
    )[1]


def heads_first(c, new, at):
    c = lax.dynamic_update_slice(c.swapaxes(1, 2), new[:, :, None], (0, 0, at[0], 0))
    return c.swapaxes(1, 2)


def layers_in_the_carry(c, new, at):
    return lax.fori_loop(0, BATCH, lambda i, c: c.at[i].set(put_one(c[i], new[i], at[i])), c)


# Each is a function of a cache of `SHAPE`, a row for each of its sequences and heads, and `AT`.
WRITES = {
    "slice": lambda c, new, at: put(c, new, at[0]),
    "slice that is clipped": lambda c, new, at: put(c, new, at[0] + 9),
    "at": lambda c, new, at: c.at[:, at[0]].set(new),
    "at for each sequence": lambda c, new, at: c.at[jnp.arange(BATCH), at].set(new),
    "at, twice to one place": lambda c, new, at: c.at[1, at * 0].set(new),
    "at, out of bounds": lambda c, new, at: c.at[0, at + 3].set(new),
    "at with arrays apart": lambda c, new, at: c.at[at % 2, 1:4, at // 2].set(new),
    "at with a stride": lambda c, new, at: c.at[:, ::2].set(new[:, None]),
    "at, of everything": lambda c, new, at: c.at[...].set(put(c, new, at[0])),
    "zeros": lambda c, new, at: c.at[1].set(0),
    "packed rows": lambda c, new, at: c.at[0, :2].set(c[1, 3:5]),
    "concatenate": lambda c, new, at: jnp.concatenate([new[:, None], c, c[:, :2]], 1),
    "window": lambda c, new, at: jnp.concatenate([c, new[:, None]], 1)[:, 1:],
    "roll": lambda c, new, at: jnp.roll(c, at[0], 1).at[:, -1].set(new),
    "stack": lambda c, new, at: jnp.stack([put(c, new, 0), c], 2),
    "pad": lambda c, new, at: put(jnp.pad(c, [(0, 0), (1, 2), (0, 0), (0, 0)]), new, 7),
    "where": lambda c, new, at: jnp.where(
        (jnp.arange(LENGTH) == at[:, None])[..., None, None], new[:, None], c
    ),
    "beams": lambda c, new, at: put(jnp.take(c, at, 0), new, 0),
    "heads first": heads_first,
    "size first": lambda c, new, at: c.mT.at[:, at[0]].set(new.mT).mT,
    "reshaped": lambda c, new, at: c.reshape(-1, HEADS, SIZE).at[at].set(new).reshape(SHAPE),
    "vmap": jax.vmap(put_one),
    "vmap of at": jax.vmap(lambda c, new, at: c.at[at].set(new)),
    "vmap of one cache": lambda c, new, at: jax.vmap(put_one, (None, 0, 0))(c[0], new, at),
    "jit": lambda c, new, at: jax.checkpoint(jax.jit(put))(c, new, at[0]),
    "scan's carry": lambda c, new, at: lax.scan(lambda c, i: (put(c, new, i), None), c, at)[0],
    "scan's layers": lambda *xs: lax.scan(lambda _, own: (None, put_one(*own)), None, xs)[1],
    "layers in the carry": layers_in_the_carry,
    "while": lambda c, new, at: until(c, new, at[0]),
    "while in vmap": jax.vmap(functools.partial(until, write=put_one)),
    "cond": lambda c, new, at: [lax.cond(i > 2, put, lambda c, *_: c, c, new, i) for i in at],
    "cond in vmap": jax.vmap(
        lambda c, new, i: lax.cond(i > 2, put_one, lambda c, *_: c, c, new, i)
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_keeps_the_cache_packed(rng, name, sweep):
    for format in ("nvfp4", "mxfp8", "fp8_row")[: 3 if sweep else 1]:
        check(WRITES[name], weight(rng, SHAPE, -1, format), normal(rng, BATCH, HEADS, SIZE), AT)


def test_vmap_outside(rng):
    check(put_one, weight(rng, SHAPE, -1), normal(rng, BATCH, HEADS, SIZE), AT, outside=jax.vmap)


def test_a_cache_may_start_empty(rng):
    def grow(past, new):
        def layer(_, own):
            return None, jnp.concatenate([own[0], own[1][None]])

        return jnp.concatenate([past, new[:, None]], 1), lax.scan(layer, None, (past, new))[1]

    check(grow, mx.zeros((BATCH, 0, HEADS, SIZE), "nvfp4"), normal(rng, BATCH, HEADS, SIZE))


def test_blocks_may_run_through_the_heads_or_along_an_earlier_axis(rng):
    def split(cache, new, at):
        heads = (
            cache.reshape(SHAPE).swapaxes(1, 2).at[:, :, at[0]].set(new.reshape(BATCH, -1, SIZE))
        )
        return heads.swapaxes(1, 2).reshape(cache.shape)

    check(split, weight(rng, (BATCH, LENGTH, HEADS * SIZE), -1, "nvfp4"), normal(rng, 2, 192), AT)
    cache, new = weight(rng, (BATCH, SIZE, LENGTH), 1), normal(rng, BATCH, SIZE)
    assert check(lambda c, new, at: c.at[..., at[0]].set(new), cache, new, AT).axis == 1


def test_a_cache_keeps_its_type_and_works_outside_jit(rng):
    cache, new = mx.zeros(SHAPE, "int8_1x32", dtype=jnp.bfloat16), normal(rng, BATCH, HEADS, SIZE)
    out = mx.quantized(put, dtype=jnp.float32)(cache, new, 2)
    jax.tree.map(np.testing.assert_array_equal, out, cache.at[:, 2].set(new))


def repeated(q, k, v, lengths):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    is_past = jnp.arange(k.shape[1]) < lengths[:, None, None, None]
    shares = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k / 8), where=is_past)
    return jnp.einsum("bhts,bshd->bthd", shares, v)


def masked(q, k, v, lengths):
    mask = jnp.arange(k.shape[1]) < lengths[:, None, None, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, local_window_size=3)


def by_lengths(q, k, v, lengths):
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)


def decode(attend):
    def step(cache, q, k, v, at):
        cache = [jax.vmap(put_one)(*pair, at) for pair in zip(cache, (k, v), strict=True)]
        return attend(q, *cache, at + 1), cache

    return step


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_tensor", "uint4_1x32"])
@pytest.mark.parametrize("attend", [by_lengths, masked, repeated])
def test_attention_reads_a_cache_that_is_partly_written(rng, attend, format, groups):
    cache = [
        mx.zeros(SHAPE, format).at[:, :2].set(normal(rng, BATCH, 2, HEADS, SIZE)) for _ in "kv"
    ]
    q, (k, v) = normal(rng, BATCH, 1, HEADS * groups, SIZE), normal(rng, 2, BATCH, HEADS, SIZE)
    out, packed = jax.jit(mx.quantized(decode(attend)))(cache, q, k, v, AT)
    expected = jax.jit(decode(attend))(
        expanded(cache), q, rounded(k, format), rounded(v, format), AT
    )
    assert np.isfinite(out).all() and all(map(is_packed, packed))
    assert_close((out, expanded(packed)), expected)


@pytest.mark.optimised
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA drops barriers before it fuses")
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_a_step_over_stacked_layers_does_not_copy_the_cache(format):
    def step(cache, x, at):
        def layer(state, i):
            x, cache = state
            keys, values = (lax.dynamic_update_slice(c, x[None], (i, 0, at, 0)) for c in cache)
            shares = jax.nn.softmax(jnp.einsum("htd,hsd->hts", x, keys[i]))
            return (jnp.einsum("hts,hsd->htd", shares, values[i]), [keys, values]), None

        return lax.scan(layer, (x, cache), jnp.arange(8))[0]

    cache = [mx.zeros((8, HEADS, 1024, SIZE), format) for _ in "kv"]
    served = jax.jit(mx.quantized(step), donate_argnums=0)
    program = served.lower(cache, jnp.ones((HEADS, 1, SIZE)), 5).compile()
    assert program.memory_analysis().temp_size_in_bytes < cache[0].nbytes / 8


def test_a_format_and_a_recipe_leave_attention_alone(rng):
    def step(params, x, k, v):
        return by_lengths((x @ params["w"]).reshape(BATCH, 1, HEADS, SIZE), k, v, AT)

    x, w = normal(rng, BATCH, 32), weight(rng, (32, HEADS * SIZE), 0)
    kv = [weight(rng, SHAPE, -1, "mxfp8") for _ in "kv"]
    expected = step({"w": expanded(w)}, rounded(x, "mxfp4"), *expanded(kv))
    assert_close(jax.jit(mx.quantized(step, a_format="mxfp4"))({"w": w}, x, *kv), expected)
    seen = []
    jax.eval_shape(mx.quantized(step, "mxfp8", where=seen.append), {"w": expanded(w)}, x, *kv)
    assert [product.weight_name for product in seen] == ["params.w"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, row: w.at[1].set(row),
        lambda embeddings, row: jnp.concatenate([embeddings, row[None]]),
        lambda a, row: a.at[1].set(row) @ row,
        lambda a, row: a.at[1].set(row)[AT],
    ],
)
def test_a_row_that_is_written_to_a_weight_stays_exact(rng, fn):
    w, row = weight(rng, (8, 32), 1), normal(rng, 32)
    with pytest.warns(mx.ExpansionWarning, match="is taken for a weight"):
        assert_close(mx.quantized(fn)(w, row), fn(expanded(w), row))


def test_a_cache_that_only_a_loop_keeps_needs_no_name(rng):
    def fn(a, new, end):
        return jnp.einsum("bshd,bhd->bs", until(a, new, end), jnp.ones_like(new))

    cache, new = weight(rng, SHAPE, -1), normal(rng, BATCH, HEADS, SIZE)
    expected = fn(expanded(cache), rounded(new, "mxfp4"), 3)
    assert_close(jax.jit(mx.quantized(fn))(cache, new, 3), expected)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda cache, x: cache.at[..., :5].set(x), "only part of its blocked axis"),
        (lambda cache, x: cache.at[0].add(x), "operand of scatter-add"),
        (lambda cache, x: cache.at[0].apply(jnp.sin), "a function is applied"),
        (lambda cache, x: jnp.where(jnp.arange(SIZE) < 5, x, cache), "elements of a block"),
        (lambda cache, x: jnp.where(AT[:, None, None, None] > 2, cache, -np.inf).max(0), "finite"),
        (lambda cache, x: jnp.concatenate([cache, jnp.full(SHAPE, np.inf)]).min(0), "not finite"),
        (lambda cache, x: (cache * x).at[0].set(x), "multiplied by a gain"),
        (lambda cache, x: lax.fori_loop(0, 2, lambda i, c: c.at[i].set(c[0]) + x, cache), "scan"),
        (lambda cache, x: lax.cond(x > 0, jnp.ones_like, lambda c: c, cache), "cond chooses it"),
    ],
)
def test_any_other_change_expands_the_cache_and_rounds_nothing(rng, fn, reason):
    cache, x = weight(rng, SHAPE, -1), jnp.float32(0.3)
    with pytest.warns(mx.ExpansionWarning) as caught:
        assert_close(jax.jit(mx.quantized(fn))(cache, x), fn(expanded(cache), x))
    assert any(reason in str(x.message) for x in caught)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_cache_stays_where_it_is(rng, kind):
    is_manual, spec = kind == AxisType.Manual, P("x", None, "y")
    types = (AxisType.Explicit if is_manual else kind,) * 2
    mesh = jax.make_mesh((2, 2), ("x", "y"), types, devices=jax.devices("cpu"))

    def fn(cache, new, end):
        return until(cache, new, end).swapaxes(1, 2).swapaxes(1, 2)

    if is_manual:
        fn = jax.shard_map(fn, mesh=mesh, in_specs=(spec, P("x", "y"), P()), out_specs=spec)
    format = "mxfp8" if is_manual else "nvfp4"
    cache, new = weight(rng, (2, LENGTH, 4, SIZE), -1, format), normal(rng, 2, 4, SIZE)
    expected = cache.at[:, :3].set(new[:, None])
    with jax.set_mesh(mesh):
        operands = jax.device_put(cache, spec), jax.device_put(new, P("x", "y")), 3
        program = jax.jit(mx.quantized(fn)).lower(*operands).compile()
        out = program(*operands)
    jax.tree.map(np.testing.assert_array_equal, out, expected)
    assert out.data_bits.sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)
    assert "all-gather" not in program.as_text()


def pack(tree):
    return jax.tree.map(lambda x: mx.zeros(x.shape, "mxfp8") if x.ndim == 4 else x, tree)


def attend_rounded(attend, query, key, value, **options):
    return attend(query, rounded(key, "mxfp8"), rounded(value, "mxfp8"), mask=options["mask"])


@pytest.mark.flax
def test_linens_decode_state(rng):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    xs, model = normal(rng, BATCH, 3, 64), nn.MultiHeadDotProductAttention(2, decode=True)
    twin = model.clone(
        attention_fn=lambda q, k, v, mask: attend_rounded(
            nn.dot_product_attention, q, k, v, mask=mask
        )
    )
    plain = model.init(jax.random.key(0), xs)
    packed = plain | {"cache": pack(plain["cache"])}
    step = jax.jit(mx.quantized(functools.partial(model.apply, mutable="cache")))
    for x in jnp.split(xs, 3, 1):
        (actual, state), (expected, own) = step(packed, x), twin.apply(plain, x, mutable="cache")
        packed, plain = packed | state, plain | own
        assert_close(actual, expected)
    assert is_packed(packed["cache"]["cached_value"])


@pytest.mark.flax
def test_nnxs_decode_state(rng):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    xs, own = (
        normal(rng, BATCH, 3, 64),
        functools.partial(attend_rounded, nnx.dot_product_attention),
    )
    model, twin = (
        nnx.MultiHeadAttention(2, 64, decode=True, attention_fn=attend, rngs=nnx.Rngs(0))
        for attend in (nnx.dot_product_attention, own)
    )
    model.init_cache(xs.shape), twin.init_cache(xs.shape)
    nnx.update(model, pack(nnx.state(model, nnx.Cache)))
    step = nnx.jit(mx.quantized(nnx.MultiHeadAttention.__call__))
    for x in jnp.split(xs, 3, 1):
        assert_close(step(model, x), twin(x))
    assert is_packed(model.cached_value.get_value())


def test_equinoxs_state(rng):
    class Memory(eqx.Module):
        index: eqx.nn.StateIndex

        def __call__(self, x, at, state):
            rows = state.get(self.index).at[at].set(x)
            return rows @ jnp.ones(SIZE), state.set(self.index, rows)

    empty, x = mx.zeros((LENGTH, SIZE), "mxfp8"), normal(rng, SIZE)
    model, state = eqx.nn.make_with_state(lambda: Memory(eqx.nn.StateIndex(empty)))()
    sums, state = eqx.filter_jit(lambda model, *rest: mx.quantized(model)(*rest))(
        model, x, 2, state
    )
    expected = expanded(empty).at[2].set(rounded(x, "mxfp8"))
    assert is_packed(state.get(model.index))
    assert_close((sums, expanded(state.get(model.index))), (expected.sum(1), expected))
