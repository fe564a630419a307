"""Four CPU devices against one, with the collectives read from the compiled HLO."""

import dataclasses
import functools
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_product, decode, densify, random_operand, random_plain

import jax_mxmma as mx
from jax_mxmma._backends import rocm, table
from jax_mxmma._backends.backend import Lowering
from jax_mxmma._core.products import Matmul
from jax_mxmma._ops import rounding_error

LINEAR = (((1,), (0,)), ((), ()))


def make_mesh(kind, shape=(4,), names=("x",)):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param)


def put(mesh, tree, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def run(function, *arguments):
    """The result, and each collective as `name:dtype`."""
    compiled = jax.jit(function).lower(*arguments).compile()
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= \(?(\w+)\[[^=]*? ({names})(?:-start)?\(", compiled.as_text())
    return compiled(*arguments), [f"{name}:{dtype}" for dtype, name in found]


SPLITS = {
    "batch": (("x",), ("x",), ("x", None, None), []),
    "m": ((None, "x"), (), (None, "x", None), []),
    "n": ((), (None, "x"), (None, None, "x"), []),
    "k": ((None, None, "x"), (None, None, "x"), (None, None, None), ["all-reduce:f32"]),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("operation", ["scaled", "weight_only", "sparse", "dot_general"])
def test_products_split_without_gathering(rng, mesh, operation, split):
    a_spec, b_spec, out_spec, expected_collectives = SPLITS[split]
    x, w = random_plain(rng, "bfloat16", (4, 8, 256)), random_plain(rng, "bfloat16", (4, 12, 256))
    kwargs = {"preferred_element_type": jnp.bfloat16}
    if operation == "sparse":
        function, a, b = functools.partial(mx.sparse_matmul, **kwargs), (x,), mx.sparsify(w)
        values = np.float64(x), densify(*b)
    elif operation == "dot_general":
        function = functools.partial(mx.dot_general, dimension_numbers=(((2,), (2,)), ((0,), (0,))))
        a, b = (x,), (w,)
        values = [
            decode("mxfp8_e4m3", *mx.quantize(v, "mxfp8", scale_rule="rceil")) for v in (x, w)
        ]
    else:
        format = "mxfp8_e4m3" if operation == "scaled" else "bfloat16"
        function = functools.partial(mx.scaled_matmul, **kwargs)
        a, b = random_operand(rng, format, x.shape), random_operand(rng, "mxfp4", w.shape)
        values = decode(format, *a), decode("mxfp4", *b)
    out, collectives = run(function, *put(mesh, a, *a_spec), *put(mesh, b, *b_spec))
    assert_product(out, *values)
    assert collectives == expected_collectives
    assert out.sharding.is_equivalent_to(NamedSharding(mesh, P(*out_spec)), 3)


@pytest.mark.parametrize("spec", [("x", None), (None, "x")])
@pytest.mark.parametrize(("format", "key"), [("mxfp6_e2m3", None), ("mxfp4", 1), ("nvfp4", None)])
def test_quantize_splits_without_gathering(rng, mesh, format, key, spec):
    def round_trip(x):
        q = mx.quantize(x, format, axis=0, key=key and jax.random.key(key))
        return q, mx.dequantize(q)

    x = random_plain(rng, "float32", (256, 8))
    actual, collectives = run(round_trip, put(mesh, x, *spec))
    jax.tree.map(np.testing.assert_array_equal, actual, round_trip(x))
    assert collectives == (["all-reduce:f32"] if format == "nvfp4" else [])
    assert actual[0].data.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec[::-1])), 2)


@pytest.mark.parametrize(("k", "a_spec", "b_spec"), [
    (2880, (None, "x"), (None, "x")),
    (64, (None, "x"), (None, "x")),
    (100, (None, "x"), ()),
    (128, ("x",), ("x",)),
    (128, ("x",), (None, "x")),
])  # fmt: skip
def test_split_through_a_block_or_one_axis_on_both_sides(rng, mesh, k, a_spec, b_spec):
    x, w = random_plain(rng, "float32", (8, k)), random_plain(rng, "float32", (12, k))

    def function(x, w):
        return mx.scaled_matmul(x, None, *mx.quantize(w, "mxfp4"), a_format="mxfp8")

    out, _ = run(function, put(mesh, x, *a_spec), put(mesh, w, *b_spec))
    assert_product(
        out,
        decode("mxfp8_e4m3", *mx.quantize(x, "mxfp8")),
        decode("mxfp4", *mx.quantize(w, "mxfp4")),
    )


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_device_put_of_an_mxarray_and_eager_call(rng, mesh, format):
    x, q = (
        random_plain(rng, "float32", (3, 128)),
        mx.quantize(random_plain(rng, "float32", (8, 128)), format),
    )
    by_rows = put(mesh, q, "x")
    by_columns = jax.device_put(q, q.shardings(NamedSharding(mesh, P(None, "x"))))
    assert by_rows.data.addressable_shards[0].data.shape == (2, 64)
    assert by_columns.data.addressable_shards[0].data.shape == (8, 16)
    for placed in (by_rows, by_columns):
        assert_product(x @ placed.T, np.float64(x), np.float64(mx.dequantize(q)))


def test_vmap_over_a_sharded_axis(rng, mesh):
    x, b = random_plain(rng, "float32", (8, 3, 64)), random_operand(rng, "mxfp4", (5, 64))
    with jax.set_mesh(mesh):
        out, collectives = run(jax.vmap(lambda x: mx.scaled_matmul(x, None, *b)), put(mesh, x, "x"))
    assert_product(out, np.float64(x), decode("mxfp4", *b))
    assert not collectives


def mlp_loss(weights, x, dot=mx.dot_general):
    return (dot(jax.nn.relu(dot(x, weights[0], LINEAR)), weights[1], LINEAR) ** 2).sum()


def straight_through_dot(x, w, _):
    return mx.scaled_matmul(x, None, w.T, None, a_format="mxfp8", b_format="mxfp4")


def sparse_dot(x, w, _):
    return mx.sparse_matmul(x, *mx.sparsify(w.T))


def mlp(rng):
    # Few bits, so that sums are exact in any order and no rounding flips between runs.
    return [np.float32(rng.integers(-2, 3, (128, 128))) for _ in range(3)]


STEPS = {
    "data": (("x",), (), ()),
    "tensor": ((), (None, "x"), ("x",)),
    "fsdp": (("x",), ("x",), (None, "x")),
}


@pytest.mark.parametrize("parallelism", STEPS)
@pytest.mark.parametrize("dot", [mx.dot_general, straight_through_dot, sparse_dot])
def test_training_step_equals_one_device(rng, mesh, dot, parallelism):
    x, *weights = arrays = mlp(rng)
    step = jax.grad(functools.partial(mlp_loss, dot=dot))
    placed_x, *placed = (
        put(mesh, v, *spec) for v, spec in zip(arrays, STEPS[parallelism], strict=True)
    )
    with jax.set_mesh(mesh):
        actual, collectives = run(step, placed, placed_x)
    for ours, expected in zip(actual, jax.jit(step)(weights, x), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())
    if parallelism != "fsdp":
        assert set(collectives) == {"all-reduce:f32"}


@pytest.mark.parametrize("dot", [mx.dot_general, straight_through_dot, sparse_dot])
def test_shard_map_sums_the_gradient_of_replicated_weights(rng, dot):
    mesh, (x, *weights) = make_mesh(AxisType.Explicit), mlp(rng)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    def step(weights, x):
        return jax.grad(lambda weights: jax.lax.psum(mlp_loss(weights, x, dot), "x"))(weights)

    actual, collectives = run(step, put(mesh, weights), put(mesh, x, "x"))
    expected = jax.jit(jax.grad(mlp_loss), static_argnums=2)(weights, x, dot)
    for ours, exact in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-5 * np.abs(exact).max())
    assert set(collectives) == {"all-reduce:f32"}


def test_shard_map_knows_that_the_result_varies(rng):
    mesh, q = make_mesh(AxisType.Auto), mx.quantize(jnp.ones((8, 32)), "mxfp4")
    wrong = jax.shard_map(lambda x, q: x @ q.T, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(wrong, jnp.ones((2, 32)), q)


def test_two_mesh_axes_and_out_sharding(rng):
    mesh, (x, w, _) = make_mesh(AxisType.Explicit, (2, 2), ("x", "y")), mlp(rng)
    with jax.set_mesh(mesh):
        dot = functools.partial(mx.dot_general, dimension_numbers=LINEAR, out_sharding=P("x", "y"))
        out, _ = run(dot, put(mesh, x, "x", "y"), put(mesh, w, "y"))
    np.testing.assert_array_equal(out, x @ w)
    assert out.sharding.spec == P("x", "y")


def test_shard_map_over_one_of_two_axes(rng, mesh):
    mesh, (x, w, _) = make_mesh(mesh.axis_types[0], (2, 2), ("x", "y")), mlp(rng)
    dot = jax.shard_map(
        lambda x, w: mx.dot_general(x, w, LINEAR),
        in_specs=(P("x"), P()),
        out_specs=P("x"),
        axis_names={"x"},
    )
    with jax.set_mesh(mesh):
        out, _ = run(dot, put(mesh, x, "x"), put(mesh, w, None, "y"))
    np.testing.assert_array_equal(out, x @ w)


WORKER = """
import sys
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
import jax_mxmma as mx

jax.config.update("jax_platforms", "cpu")
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = jax.make_mesh((2,), ("x",))
x, w = np.load("inputs.npy")
x = jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("x")), lambda index: x[index])
with jax.set_mesh(mesh):
    loss = lambda w, x: (mx.dot_general(x, w, (((1,), (0,)), ((), ()))) ** 2).sum()
    np.save(f"gradient{rank}.npy", jax.jit(jax.grad(loss))(w, x))
"""


def test_step_across_two_processes(rng, tmp_path):
    x, w, _ = mlp(rng)
    np.save(tmp_path / "inputs.npy", [x, w])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, rank], cwd=tmp_path)
        for rank in "01"
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected = jax.grad(lambda w: (mx.dot_general(x, w, LINEAR) ** 2).sum())(w)
    for rank in "01":
        np.testing.assert_allclose(np.load(tmp_path / f"gradient{rank}.npy"), expected, rtol=1e-6)


def test_a_key_for_each_device_and_forward_mode(rng, mesh):
    x, w, _ = mlp(rng)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    def loss(w, keys):
        return jax.lax.pmean(mx.dot_general(x, w, LINEAR, recipe="mxfp4", key=keys[0]).sum(), "x")

    keys, exact = put(mesh, jax.random.split(jax.random.key(0), 4), "x"), x.T @ np.ones_like(x)
    with jax.set_mesh(mesh):
        actual = jax.jit(jax.grad(loss))(put(mesh, w), keys)
        tangent = lambda x, w: jax.jvp(lambda w: mx.dot_general(x, w, LINEAR), (w,), (w,))[1]  # noqa: E731
        out, _ = run(tangent, put(mesh, x, None, "x"), put(mesh, w, "x"))
    assert np.linalg.norm(actual - exact) < 0.3 * np.linalg.norm(exact)
    np.testing.assert_array_equal(out, x @ w)


def test_shard_map_splits_an_mxarray_between_blocks(rng):
    mesh, (x, w, _) = make_mesh(AxisType.Auto), mlp(rng)
    product = jax.shard_map(
        lambda x, q: jax.lax.psum(x @ q.T, "x"), mesh=mesh, in_specs=P(None, "x"), out_specs=P()
    )
    np.testing.assert_array_equal(jax.jit(product)(x, mx.quantize(w, "mxfp4")), x @ w.T)
    with pytest.raises(ValueError, match="leaves have been changed"):
        jax.jit(product)(x[:, :100], mx.quantize(w[:, :100], "mxfp4"))


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_moving_rows_of_a_sharded_mxarray_keeps_their_bits(rng, mesh, format):
    x = random_plain(rng, "float32", (8, 4, 64))
    x[1, 2] = 0
    q, ids = mx.quantize(x, format), jnp.array([[6, 1], [1, 3]])

    def moves(q, ids):
        return q[ids], q[1], q[ids[0, 0]], q[3:6], q[::-1], q[:, 1:], q.transpose((1, 0, 2))

    for spec in (("x",), (None, "x")):
        placed = put(mesh, q, *spec)
        for actual in (jax.jit(moves)(placed, ids), moves(placed, ids)):
            jax.tree.map(np.testing.assert_array_equal, actual, moves(q, ids))


def test_a_look_up_does_not_gather_the_table(rng, mesh):
    q, ids = mx.quantize(random_plain(rng, "float32", (64, 64)), "mxfp8"), jnp.array([60, 1])
    out, collectives = run(lambda q, ids: mx.dequantize(q[ids]), put(mesh, q, "x"), ids)
    np.testing.assert_array_equal(out, mx.dequantize(q)[ids])
    assert not [name for name in collectives if "gather" in name]


@pytest.mark.parametrize("spec", [("x",), (None, "x"), (None, None, "x")])
def test_sharded_mxarray_in_products_that_rearrange_it(rng, mesh, spec):
    x = random_plain(rng, "float32", (4, 128))
    q = mx.quantize(random_plain(rng, "float32", (4, 4, 128)), "mxfp8")

    def calls(x, q):
        merged = mx.dot_general(x, q, (((1,), (2,)), ((), ())))
        mapped = jax.vmap(lambda q: x @ q.T, 1)(q)
        return merged, mapped, jax.grad(lambda x: (x @ q.mT).sum())(x)

    with jax.set_mesh(mesh):
        actual = jax.jit(calls)(put(mesh, x), put(mesh, q, *spec))
    for ours, expected in zip(actual, jax.jit(calls)(x, q), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("k", [48, 128, 8])
@pytest.mark.parametrize("spec", [("x",), (None, "x")])
def test_sparsify_and_densify(rng, mesh, k, spec):
    def calls(w):
        kept = mx.sparsify(w)
        return kept, mx.densify(*kept), mx.sparse_matmul(w, *kept)

    w = np.float32(rng.integers(-8, 9, (8, k)))
    placed = put(mesh, w, *spec)
    for actual in (jax.jit(calls)(placed), calls(placed)):
        jax.tree.map(np.testing.assert_array_equal, actual, calls(w))


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("implementation", ["simulate:gfx1201", "native"])
def test_integers_with_k_split(rng, mesh, dtype, implementation):
    a, b = (random_plain(rng, dtype, (rows, 256)) for rows in (4, 8))

    def product(a, b):
        return mx.scaled_matmul(a, None, b, None, implementation=implementation)

    placed = put(mesh, (a, b), None, "x")
    for out in (product(*placed), jax.jit(product)(*placed)):
        assert_product(out, np.float64(a), np.float64(b))


def test_clamp_saturates_with_k_split(mesh, monkeypatch):
    """Each device's part fits int32, and their sum does not."""
    a = put(mesh, np.full((1, 131072 + 128), -128, np.int8), None, "x")

    def product(a, implementation):
        config = mx.KernelConfig(clamp=True, tile_k=1024)
        return mx.scaled_matmul(a, None, a, None, implementation=implementation, config=config)

    # XLA cannot split the simulator's callback, so a stand-in takes the part of a GPU's kernel.
    def saturating(problem, buffers, config):
        total = buffers["a"].astype(jnp.float32) @ buffers["b"].astype(jnp.float32).T
        return {"out": total.astype(jnp.int32)}

    assert product(a, "simulate:gfx1250").item() == 2**31 - 1
    fields = rocm.LOWERINGS[Matmul].fields
    monkeypatch.setitem(table.BACKENDS[0].lowerings, Matmul, Lowering(saturating, fields))
    assert jax.jit(product, static_argnums=1)(a, "native").item() == 2**31 - 1


@pytest.mark.parametrize("spec", [("x",), (None, "x")])
def test_quantize_tree_reports_the_same_errors(rng, mesh, spec, monkeypatch):
    monkeypatch.setattr(rounding_error, "_PANEL_ELEMENTS", 1000)
    w = random_plain(rng, "float32", (12, 20, 128))
    (_, actual), (_, expected) = (mx.quantize_tree([x], "mxfp8") for x in (put(mesh, w, *spec), w))
    assert dataclasses.astuple(actual["0"]) == pytest.approx(dataclasses.astuple(expected["0"]))


@pytest.mark.parametrize("spec", [(), ("x",)])
def test_indices_may_be_sharded(rng, mesh, spec):
    w, ids = random_plain(rng, "float32", (8, 4, 32)), np.int32([3, 0, 1, 3])
    q = mx.quantize(put(mesh, w, *spec), "mxfp8")
    rows = jax.jit(lambda q, ids: (q[ids], q[:, ids]))(q, put(mesh, ids, "x"))
    values = np.asarray(mx.dequantize(q))
    for actual, expected in zip(rows, (values[ids], values[:, ids]), strict=True):
        np.testing.assert_array_equal(mx.dequantize(actual), expected)
