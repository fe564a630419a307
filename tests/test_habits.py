"""What JAX and its libraries do to a tree's leaves gives the right values, or raises."""

import copy
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import FLOAT_SCALED, SCALED, assert_product, random_plain

import jax_mxmma as mx

FORMATS = ["mxfp8", "mxfp4", "nvfp4", "fp8_row"]
every_format = pytest.mark.parametrize("format", FORMATS)


def bits(q):
    parts = q.data, q.scale, q.global_scale
    return [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in parts if x is not None]


def temporaries(function, *arguments, **options):
    compiled = jax.jit(function, **options).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def abstract(format, *shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(lambda x: mx.quantize(x, format), x)


@pytest.mark.parametrize("format", [*SCALED, *FLOAT_SCALED])
def test_every_source_gives_one_pytree_of_bits(rng, format, tmp_path):
    w, x = random_plain(rng, "bfloat16", (100, 8)), random_plain(rng, "bfloat16", (4, 100))
    q = mx.quantize(w, format, axis=0)
    paths, structure = jax.tree.flatten_with_path(q)
    names = ["data_bits", "scale_bits", "global_scale_bits"][: 2 + (format == "nvfp4")]
    assert [(path[0].name, leaf.dtype.kind) for path, leaf in paths] == [(x, "u") for x in names]
    assert q.dtype == jnp.bfloat16

    mx.save(tmp_path / "q", {"q": q, "gain": jnp.ones(3)})
    described = {"format": format, "shape": q.shape, "axis": 0, "dtype": q.dtype}
    options = {"method": "nearest", "progress": False}
    for other in (
        mx.load(tmp_path / "q")["q"],
        pickle.loads(pickle.dumps(q)),
        copy.deepcopy(q),
        mx.MXArray(q.data, q.scale, q.global_scale, **described),
        mx.MXArray(*jax.tree.leaves(q), **described),
        mx.quantize_tree(w, format, axis=0)[0],
        mx.quantize_model(lambda w, x: x @ w, w, [x], format, **options)[0],
    ):
        assert jax.tree.structure(other) == structure and bits(other) == bits(q)
    searched, _ = mx.quantize_model(lambda w, x: x @ w, w, [x], format, progress=False)
    assert jax.tree.structure(searched) == structure


@every_format
def test_zeros_like_gives_zeros(format):
    q = jax.tree.map(jnp.zeros_like, mx.quantize(jnp.ones((2, 64)), format))
    assert not mx.dequantize(q).any() and not (q @ q.T).any()


ARITHMETIC = {
    "adamw": lambda q: optax.adamw(0.1).update(zeros(q), optax.adamw(0.1).init(q), q),
    "decay": lambda q: optax.add_decayed_weights(0.1).update(zeros(q), (), q),
    "momentum": lambda q: optax.trace(0.9).update(zeros(q), optax.trace(0.9).init(q)),
    "average": lambda q: optax.incremental_update(q, q, 0.1),
    "cast": lambda q: jax.tree.map(lambda x: x.astype(jnp.bfloat16), q),
    "cast on the host": lambda q: jax.tree.map(np.float64, jax.device_get(q)),
    "cast of scales": lambda q: jax.tree.map(lambda x: x if x is q.data_bits else 1.0 * x, q),
}


def zeros(q):
    return jax.tree.map(jnp.zeros_like, q)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_the_codes_raises(rng, name):
    for format, axis in zip(FORMATS, (0, 1, 0, 1), strict=True):
        q = mx.quantize(random_plain(rng, "float32", (40, 70)), format, axis=axis)
        for function in [ARITHMETIC[name]] + [jax.jit(ARITHMETIC[name])] * ("host" not in name):
            with pytest.raises(TypeError, match=r"became b?float\d+.*optax\.set_to_zero"):
                function(q)


@every_format
def test_placeholders_shapes_and_statistics_pass(rng, format):
    q = mx.quantize(random_plain(rng, "float32", (40, 64)), format, axis=0)
    for function in (
        lambda x: "label",
        lambda x: x.shape[-1],
        lambda x: x.sharding,
        lambda x: x.mean(),
        lambda x: x.mean(-1),
        lambda x: x > 0,
        lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32),
    ):
        tree = jax.tree.map(function, q)
        expected = [*map(function, jax.tree.leaves(q))]
        assert all(map(np.array_equal, jax.tree.leaves(tree), expected))
        assert repr(tree).startswith("MXArray(")


@every_format
def test_leaves_of_other_integer_types_are_refused_when_used(format, tmp_path):
    q = jax.tree.map(jnp.int32, mx.quantize(jnp.ones((2, 32)), format))
    for use in (
        mx.dequantize,
        lambda q: q @ jnp.ones(32),
        mx.quantized(lambda q: q @ jnp.ones(32)),
        lambda q: mx.save(tmp_path / "q", {"q": q}),
    ):
        with pytest.raises(TypeError, match=r"dtype int32; .* leaves have been changed"):
            use(q)


@every_format
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_grad_refuses_the_leaves_and_an_optimiser_keeps_them(rng, format, axis, wrap):
    x, w = random_plain(rng, "float32", (4, 64)), np.float32(rng.normal(size=(64, 64)))
    q = mx.quantize(w, format, axis=axis)
    params = {"weight": q, "bias": jnp.ones(64)}

    def loss(params):
        weight = params["weight"].T if axis else params["weight"]
        return ((x @ weight + params["bias"]) ** 2).mean()

    with pytest.raises(TypeError, match="uint8"):
        jax.grad(loss)(params)
    groups = {"weight": optax.set_to_zero(), "bias": optax.adamw(0.1)}
    optimiser = optax.multi_transform(groups, {name: name for name in groups})

    def update(params, gradients):
        updates, _ = optimiser.update(gradients, optimiser.init(params), params)
        return optax.apply_updates(params, updates)

    gradient = jax.grad(loss, allow_int=True)
    for updated in (
        wrap(lambda params: update(params, gradient(params)))(params),
        wrap(update)(params, wrap(gradient)(params)),
    ):
        assert bits(updated["weight"]) == bits(q) and loss(updated) < loss(params)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("axis", [0, 1])
def test_what_training_loops_do_to_gradients(wrap, axis):
    q = mx.quantize(jnp.ones((64, 64)), "nvfp4", axis=axis)
    params = {"w": q, "x": jnp.ones(64)}
    gradient = jax.grad(lambda p: ((p["w"] if axis else p["w"].T) @ p["x"]).sum(), allow_int=True)
    split = optax.selective_transform(optax.adamw(0.1), freeze_mask={"w": True, "x": False})

    def by(optimiser):
        return lambda p, g: optax.apply_updates(p, optimiser.update(g, optimiser.init(p), p)[0])

    def by_hand(p, g):
        return jax.tree.map(lambda x, g: x - 0.1 * g, p, g)

    mesh = jax.make_mesh(
        (2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    mean = jax.shard_map(
        lambda p: jax.lax.pmean(gradient(p), "d"), mesh=mesh, in_specs=jax.P(), out_specs=jax.P()
    )
    for step in (
        by(optax.chain(optax.clip_by_global_norm(1.0), split)),
        by(optax.masked(optax.adamw(0.1), {"w": False, "x": True})),
        by(optax.sgd(0.1)),
        by_hand,
        lambda p, g: by(split)(p, jax.tree.map(lambda x, y: jnp.add(x, y) / 128, g, g)),
        lambda p, g: by(split)(p, mean(p)),
    ):
        after = wrap(lambda p, step=step: step(p, gradient(p)))(params)
        assert bits(after["w"]) == bits(q) and (after["x"] < 1).all()
    for optimiser in (optax.adam(0.1), optax.MultiSteps(split, 2)):
        with pytest.raises((TypeError, ValueError), match=r"optax\.set_to_zero\(\) in an optax"):
            wrap(lambda p, each=optimiser: by(each)(p, gradient(p)))(params)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_derivative_rule_may_pass_its_tangents_on(rng, wrap):
    x = random_plain(rng, "float32", (4, 64))
    q = mx.quantize(random_plain(rng, "float32", (8, 64)), "mxfp4")
    product = jax.custom_jvp(lambda x, q: x @ q.T)
    product.defjvp(lambda primals, tangents: jax.jvp(product.fun, primals, tangents))
    gradient = jax.grad(wrap(lambda x, q: product(x, q).sum()))(x, q)
    assert_product(gradient, np.ones((4, 8)), np.float64(mx.dequantize(q)).T)


def test_building_an_array_from_what_is_being_differentiated_raises():
    q = mx.quantize(jnp.ones((2, 32)), "nvfp4")

    def total(factor):
        return mx.dequantize(
            mx.MXArray(q.data, q.scale, factor, format="nvfp4", shape=q.shape)
        ).sum()

    with pytest.raises(TypeError, match="quantised data has no gradient"):
        jax.grad(total)(1.0)


@pytest.mark.parametrize("first", ["jax_mxmma", "flax.serialization"])
def test_flax_serialises_it_whichever_is_imported_first(first):
    program = f"""
import {first}, numpy as np, jax_mxmma as mx
x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float16)
tree, other = ({{"w": mx.quantize(x, name, axis=0)}} for name in ("nvfp4", "mxfp4"))
from flax import serialization
back = serialization.from_bytes(other, serialization.to_bytes(tree))["w"]
assert (back.format, back.dtype) == ("nvfp4", np.float16)
np.testing.assert_array_equal(mx.dequantize(back), mx.dequantize(tree["w"]))
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


@pytest.mark.parametrize("format", ["mxfp8", "mxint8", "fp8_1x128"])
def test_unpacking_copies_nothing(format):
    q = mx.quantize(jnp.ones((256, 1024)), format)
    data, _ = q
    assert data.dtype != np.uint8
    assert data.unsafe_buffer_pointer() == q.data_bits.unsafe_buffer_pointer()
    x = jnp.ones((1, 1024))
    assert temporaries(lambda x, q: mx.scaled_matmul(x, None, *q, b_format=format), x, q) == 0


def test_a_part_outlives_the_donation_of_its_array():
    q = mx.quantize(jnp.ones((256, 1024)), "mxfp8")
    data, expected = q.data, np.array(q.data)
    jax.jit(lambda q: jax.tree.map(lambda x: x + 1, q), donate_argnums=0)(q)
    np.testing.assert_array_equal(data, expected)
    q = mx.quantize(jnp.ones((256, 1024)), "mxfp8")
    jax.jit(lambda x: -x, donate_argnums=0)(q.data)
    assert (mx.dequantize(q) == 1).all()


@every_format
def test_scan_copies_one_layer_at_a_time(format):
    def model(x, stack):
        return jax.lax.scan(lambda x, layer: (x @ layer.T, None), x, stack)[0]

    stack = abstract(format, 16, 1024, 1024)
    assert temporaries(model, jnp.ones((1, 1024)), stack) < stack.nbytes / 8


def append(cache, x, position):
    new = mx.quantize(x, cache.format)
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice(old, new, (position, 0)), cache, new
    )


@every_format
def test_a_donated_cache_is_updated_in_place(rng, format):
    x = random_plain(rng, "float32", (2, 128))
    small, large = (
        temporaries(append, abstract(format, rows, 128), x, 3, donate_argnums=0)
        for rows in (1024, 65536)
    )
    assert small == large
    empty = jax.tree.map(jnp.zeros_like, abstract(format, 8, 128))
    expected = np.zeros((8, 128))
    expected[3:5] = mx.dequantize(mx.quantize(x, format))
    assert_product(x @ append(empty, x, 3).T, np.float64(x), expected)
