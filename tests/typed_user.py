"""Ordinary use, which `mypy` checks and nothing runs. Each `ignore` marks an error that it sees."""

from pathlib import Path
from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_mxmma as mx
from jax_mxmma import nnx as mx_nnx


def multiply(x: jax.Array, w: np.ndarray, sizes: jax.Array) -> None:
    q = assert_type(mx.quantize(w, "mxfp4", scale_rule="rceil"), mx.MXArray)
    data, scale = q
    assert_type(
        mx.scaled_matmul(x, None, data, scale, preferred_element_type=jnp.bfloat16), jax.Array
    )
    assert_type(mx.scaled_matmul(x, None, q, None, config=mx.KernelConfig(split_k=2)), jax.Array)
    assert_type(x @ q.T, jax.Array)
    assert_type(q @ x, jax.Array)
    assert_type(mx.dequantize(q[2:5], jnp.bfloat16), jax.Array)
    assert_type(q.astype("bfloat16"), mx.MXArray)
    assert_type(mx.sparse_matmul(x, *mx.sparsify(w)), jax.Array)
    assert_type(mx.grouped_matmul(x, None, q, None, sizes), jax.Array)
    assert_type(mx.gather_matmul(x, None, q, None, 3), jax.Array)
    assert_type(q.shape, tuple[int, ...])
    assert_type(mx.__version__, str)


def train(x: jax.Array, w: jax.Array, sizes: jax.Array, model: nnx.Module) -> None:
    recipe = mx.Recipe(mx.ProductRecipe("mxfp8", "mxfp4"))
    assert_type(mx.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=recipe), jax.Array)
    assert_type(mx.ragged_dot(x, w, sizes, recipe="mxfp4", key=jax.random.key(0)), jax.Array)
    assert_type(mx.Recipe.preset("nvfp4"), mx.Recipe)
    nnx.Linear(8, 8, dot_general=mx.dot_general, rngs=nnx.Rngs(0))
    mx_nnx.Linear(8, 8, recipe="mxfp8", rngs=nnx.Rngs(0))(x)
    mx_nnx.convert(model, "mxfp8")


def serve(params: dict[str, jax.Array], x: jax.Array, folder: Path) -> None:
    quantised, report = mx.quantize_tree(params, "mxfp4", match="*_proj.weight")
    assert_type(report["w"], mx.TensorReport)
    mx.save(folder / "model.safetensors", quantised)
    loaded = mx.load("model.safetensors")
    mx.scaled_matmul(x, None, loaded["w"], None)
    x @ loaded["w"].T
    mx.export(folder, loaded, config={"model_type": "llama"})
    jax.export.export(jax.jit(multiply), disabled_checks=mx.disabled_export_checks())


def unedited(params: dict[str, mx.MXArray], x: jax.Array) -> None:
    def model(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return x @ params["w"]

    assert_type(mx.quantized(model)(params, x), jax.Array)


def mistakes(x: jax.Array, q: mx.MXArray) -> None:
    mx.quantize(x, 4)  # type: ignore[arg-type]
    mx.scaled_matmul(x, None, q)  # type: ignore[call-arg]
    mx.dequantize(x)  # type: ignore[arg-type]
    mx.KernelConfig(split_k="two")  # type: ignore[arg-type]
