"""Experts across four devices give what one device gives, and are never gathered."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_by_rows, matrix_of_rows, random_nvfp4, random_plain

import jax_mxmma as mx

M, K, N, G = 72, 128, 256, 8
SIZES = np.int32([9, 0, 20, 1, 13, 0, 17, 5])


def make_mesh(kind):
    return jax.make_mesh((4,), ("x",), axis_types=(kind,), devices=jax.devices("cpu"))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def mesh(request):
    mesh = make_mesh(request.param)
    with jax.set_mesh(mesh):
        yield mesh


def put(mesh, x, spec):
    sharding = NamedSharding(mesh, spec)
    return jax.device_put(x, x.shardings(sharding) if isinstance(x, mx.MXArray) else sharding)


def run_without_moving_experts(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    moved = re.findall(r"= (.*) (?:all-gather|all-to-all|collective-permute)", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(moved))
    assert [shape for shape in shapes if shape.count(",") > 1 and f"{M}," not in shape] == []
    return compiled(*arguments)


SPLITS = {
    "n": (P(), P(None, "x")),
    "k": (P(None, "x"), P(None, None, "x")),
    "experts": (P(), P("x")),
    "rows": (P("x"), P()),
    "rows and n": (P("x"), P(None, "x")),
    "rows and experts": (P("x"), P("x")),
}


@pytest.mark.parametrize("split", SPLITS)
def test_products_with_packed_experts(rng, mesh, split):
    x, (w, values) = random_plain(rng, "float32", (M, K)), random_nvfp4(rng, (G, N, K))
    bias, matrix = random_plain(rng, "float32", (G, N)), matrix_of_rows(SIZES, M)

    def products(x, w, bias, sizes, index):
        gathered = mx.gather_matmul(x[:, None], None, w, None, index, bias=bias)
        return mx.grouped_matmul(x, None, w, None, sizes, bias=bias), gathered[:, 0]

    placed = (put(mesh, *each) for each in zip((x, w), SPLITS[split], strict=True))
    for out in run_without_moving_experts(products, *placed, bias, SIZES, matrix):
        assert_by_rows(out, x, values, matrix, bias)


def step(dot, x, w, g):
    out, backward = jax.vjp(dot, x, w)
    x_bar, w_bar = backward(jnp.zeros_like(out) + g)
    return out, x_bar, w - w_bar


def layer(rng):
    return [random_plain(rng, "float32", shape) for shape in ((M, K), (G, K, N), (M, N))]


def assert_alike(actual, expected):
    for ours, alone in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-4)


@pytest.mark.parametrize("split", ["n", "k", "experts", "rows"])
def test_a_training_step(rng, mesh, split):
    def dot(x, w):
        return mx.ragged_dot(x, w, SIZES, recipe="mxfp4", key=jax.random.key(0))

    (x, w, g), (x_spec, w_spec) = layer(rng), SPLITS[split]
    w_spec = P(*((*w_spec, None, None, None)[axis] for axis in (0, 2, 1)))
    placed = put(mesh, x, x_spec), put(mesh, w, w_spec)
    actual = run_without_moving_experts(lambda x, w: step(dot, x, w, g), *placed)
    assert actual[2].sharding.is_equivalent_to(placed[1].sharding, 3)
    with jax.set_mesh(None):
        assert_alike(actual, jax.jit(lambda x, w: step(dot, x, w, g))(x, w))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_expert_parallelism_with_an_offset(rng, kind):
    def own_experts(x, w):
        offset = jax.lax.axis_index("x") * len(w)
        return jax.lax.psum(mx.ragged_dot(x, w, SIZES, group_offset=offset), "x")

    mesh, (x, w, g) = make_mesh(kind), layer(rng)
    parallel = jax.shard_map(own_experts, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    with jax.set_mesh(mesh):
        placed = put(mesh, x, P()), put(mesh, w, P("x"))
        actual = run_without_moving_experts(lambda x, w: step(parallel, x, w, g), *placed)
    assert_alike(actual, step(lambda x, w: mx.ragged_dot(x, w, SIZES), x, w, g))
