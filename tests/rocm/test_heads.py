"""Every route reads `b` where it lies, when its heads are behind its rows as in a cache."""

import jax
import numpy as np
import pytest
from reference import assert_biased, assert_product, decode, random_buffers
from simulated import make_problem

from jax_mxmma._backends import table
from jax_mxmma._core.formats import F32
from jax_mxmma._core.products import Epilogue
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels.expanded import candidates as expanded

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1250"]
HEADS = {"a_batch": (2, 3), "b_batch": (2, 3), "inner_axes": 1}
ROUTES = ["few_rows=True", "tile_m=16,tile_n=16", "tile_m=16,tile_n=128,split_k=2"]


def multiply(problem, chip, config, buffers):
    config = KernelConfig.parse(config)
    return jax.jit(lambda x: table.lower(problem, x, None, f"simulate:{chip}", config))(buffers)[
        "out"
    ]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("config", ROUTES)
@pytest.mark.parametrize(
    "a, b, k",
    [
        ("bfloat16", "mxfp8_e4m3", 128),
        ("mxfp4", "mxfp4", 2336),
        ("float32", "nvfp4", 96),
        ("fp8_1x128", "fp8_1x128", 288),
        ("bfloat16", "uint4_1x32_f16_offset", 160),
        ("bfloat16", "int8_row_bf16", 64),
    ],
)
def test_every_part_of_b_is_read_in_its_order(chip, config, a, b, k, rng):
    epilogue = Epilogue(False, b == "nvfp4", F32, (2, 3))
    problem = make_problem(a, b, 3, 20, k, epilogue=epilogue, **HEADS)
    buffers, a, b = random_buffers(rng, problem)
    for name in problem.inputs.keys() - buffers.keys() - {"bias"}:
        buffers[name] = rng.uniform(0.1, 10, problem.inputs[name].shape).astype(np.float32)
    buffers["bias"] = rng.normal(size=(2, 3, 1, 20)).astype(np.float32)
    b = b * buffers.get("b_global_scale", 1)
    assert_biased(multiply(problem, chip, config, buffers), a, b, buffers["bias"][..., 0, :])


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "config, workspace", [(ROUTES[0], 0), ("expand=b", 1 << 20), ("expand=b", 1 << 14)]
)
def test_extreme_scales_of_one_head(chip, config, workspace, monkeypatch, rng):
    monkeypatch.setattr(expanded, "WORKSPACE_BYTES", workspace)
    problem = make_problem("bfloat16", "mxfp4", 3, 21 + workspace.bit_length(), 64, **HEADS)
    buffers, a, _ = random_buffers(rng, problem)
    scales = buffers["b_scale"].view(np.uint8)
    scales[1, 2, -1], scales[0, 1, 2, 0] = 230, 255
    b = decode("mxfp4", buffers["b"], scales)
    assert_product(multiply(problem, chip, config, buffers), a, b)
