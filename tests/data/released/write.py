"""Wrote this folder at c1815da. The files stand for what users have stored: never run it again."""

import pathlib
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp

import jax_mxmma as mx

folder = pathlib.Path(__file__).resolve().parent
x = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)
x[1] = 0
tree = {name: mx.quantize(x, name) for name in ("mxfp8", "mxfp6_e2m3", "mxfp4", "mxint8")}
tree["nvfp4"] = mx.quantize(x.T, "nvfp4", axis=0)

np.savez(folder / "values.npz", **{name: mx.dequantize(q) for name, q in tree.items()})
objects = {
    "tree": jax.device_get(tree),
    "recipe": mx.Recipe.preset("nvfp4"),
    "config": mx.KernelConfig(instruction="v_mfma_scale_f32_32x32x64_f8f6f4", tile_m=64),
    "report": mx.TreeReport(w=mx.TensorReport(480, 102, 0.125, 0.5)),
    "error": mx.UnsupportedError("no kernel"),
}
(folder / "objects.pickle").write_bytes(pickle.dumps(objects))
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder / "orbax", tree)
