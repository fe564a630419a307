"""The training example's mixture of experts."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jax_mxmma as mx

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

pytestmark = pytest.mark.flax
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train.py"))


def every_expert_on_every_token(layer, x):
    scores = x @ layer.router[...]
    is_chosen = scores >= jax.lax.top_k(scores, 2)[0][:, -1:]
    y = jax.nn.relu(x @ layer.up[...]) @ layer.down[...]
    return (jax.nn.softmax(scores, where=is_chosen).T[..., None] * y).sum(0)


@pytest.mark.parametrize(
    ("recipe", "least", "most"), [(mx.Recipe(), 0, 1e-5), ("mxfp8", 0.02, 0.2)]
)
def test_only_a_recipe_moves_the_gradients(rng, recipe, least, most):
    layer = EXAMPLE["Experts"](5, nnx.Rngs(0))
    x, target = jax.numpy.asarray(rng.standard_normal((2, 50, EXAMPLE["WIDTH"]), np.float32))

    def gradients(forward):
        loss = lambda layer: optax.l2_loss(forward(layer, x), target).sum()  # noqa: E731
        return jax.tree.leaves(nnx.jit(nnx.grad(loss))(layer))

    ours = mx.quantized(type(layer).__call__, recipe, where=EXAMPLE["is_quantised"])
    pairs = zip(gradients(ours), gradients(every_expert_on_every_token), strict=True)
    errors = [np.linalg.norm(got - expected) / np.linalg.norm(expected) for got, expected in pairs]
    assert len(errors) == 3 and least <= min(errors) and max(errors) < most
