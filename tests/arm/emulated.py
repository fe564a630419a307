"""The part of the suite that `.ci/arm` runs under QEMU, where a program takes a third of a second.

The arguments are the instruction sets that the processor must report, best first.
"""

import os
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import test_conformance as conformance
from backends import Backend
from cpu import test_across_kernels as across
from cpu import test_kernels as kernels
from cpu import test_quantize_kernels as quantiser

from jax_mxmma._backends import cpu, cpu_rounding
from jax_mxmma._backends.xla import quantizing
from jax_mxmma._core.formats import BF16, F16, F32, SCALED_FORMATS
from jax_mxmma._core.rounding import Quantize, Rotation, Rounding

# Each route with each of its decoders. 19 rows are an odd number of tiles, with a ragged last one.
ROUTES = {
    "few rows of floats": [
        ("bfloat16", "mxfp4", 1),
        ("float32", "nvfp4", 4),
        ("float32", "bfloat16", 2),
        ("float16", "mxfp8_e4m3", 1),
        ("float32", "mxfp6_e3m2", 3),
    ],
    "float32": [("float32", "mxint8", 19), ("float16", "mxfp4", 19)],
    "bfloat16": [("mxfp8_e5m2", "nvfp4", 19), ("bfloat16", "fp8_1x128", 19)],
    "few rows of integers": [
        ("mxint8", "mxfp4", 2),
        ("mxint8", "mxint8", 1),
        ("mxfp4", "mxfp6_e2m3", 1),
        ("nvfp4", "nvfp4", 2),
    ],
    "integer": [("mxint8", "mxfp4", 19), ("mxfp6_e2m3", "nvfp4", 19), ("int8", "int8", 19)],
    "wide scales": [
        ("float32", "int4_1x32_f16", 1),
        ("float32", "uint8_1x64_offset", 4),
        ("bfloat16", "uint4_1x32_bf16_offset", 19),
        ("bfloat16", "int8_1x128_f16", 19),
        ("mxint8", "int4_1x128_bf16", 2),
        ("int8_row", "uint4_1x64_f16", 1),
        ("mxint8", "uint4_row_offset", 2),
        ("int8_row", "int8_row", 1),
        ("mxint8", "uint4_1x32_offset", 19),
    ],
}


def check_routes(rng):
    for cases in ROUTES.values():
        for a, b, m in cases:
            kernels.check_random(rng, a, b, m, 29, 672)
    for b, m in (("nvfp4", 1), ("uint4_1x32_f16", 7), ("mxfp8_e4m3", 19)):
        across.test_every_format_on_every_route(rng, b, m, 131, 160)
    kernels.test_sparse(rng, "bfloat16", 1)
    kernels.test_nibbles_under_every_scale_byte(rng, "mxint8", "nvfp4", 1)
    kernels.test_nibbles_under_every_scale_byte(rng, "bfloat16", "mxfp4", 14)


def check_conformance(rng):
    """Through the public calls, on the set that they pick."""
    backend = Backend(f"cpu:{cpu.instruction_set()}")
    conformance.test_ragged_shapes(backend, rng, 31, 35, 100, "mxfp4", "mxfp8_e4m3")
    conformance.test_extreme_scales(backend, "mxfp4")
    conformance.test_opposite_extremes_cancel_block_by_block(backend, rng, 1, ("mxfp4", "mxfp4"))
    conformance.test_nan_scale_next_to_a_tail_stays_in_its_row(backend, rng, "mxfp4", 160)
    conformance.test_narrow_results(backend, rng, jnp.float16)
    conformance.test_sparse_types(backend, rng, "bfloat16", "bfloat16")


def check_quantiser(name, rng):
    """XLA compiles too slowly here to check more than one problem. `portable` stands in for it."""

    def rounding(format, *arguments, **fields):
        return Rounding(SCALED_FORMATS[format], *arguments, **fields)

    def native(name, problem, buffers):
        os.environ["JAX_MXMMA_CPU_ISA"] = name
        return quantiser.both_passes(cpu_rounding.run, cpu_rounding.run, problem, buffers)

    directions = [
        (F32, rounding("nvfp4"), None),
        (BF16, rounding("mxint8"), rounding("mxfp4", "rceil", Rotation(32, 2), stream=1)),
        (F16, rounding("mxfp6_e2m3", is_seeded=True), rounding("fp8_row")),
        (F32, rounding("fp8_128x128"), rounding("mxfp8_e5m2", "even", Rotation(16))),
        (F16, rounding("int4_1x32"), rounding("uint8_1x128", stream=0)),
    ]
    problems = [Quantize(input, (70, 150), *both) for input, *both in directions]

    @jax.jit
    def run(inputs):
        cases = [*zip(problems, inputs, strict=True)]
        expected = [native("portable", *case) for case in cases[1:]]
        first = quantiser.both_passes(quantizing.peaks, quantizing.quantize, *cases[0])
        return [native(name, *case) for case in cases], [first, *expected]

    results = run([quantiser.random_inputs(rng, problem) for problem in problems])
    as_bytes = jax.tree.map(lambda x: np.asarray(x).view(np.uint8), results)
    jax.tree.map(np.testing.assert_array_equal, *as_bytes)


def main(*sets):
    assert cpu.instruction_sets() == sets, cpu.instruction_sets()
    assert cpu.instruction_set() == sets[0]
    jax.config.update("jax_disable_most_optimizations", True)
    rng = np.random.default_rng(0)
    with mock.patch.object(cpu, "instruction_sets", lambda: sets[:-1]):  # All but `portable`.
        check_routes(rng)
    check_conformance(rng)
    if sets[0] == "neon":  # Every set has this one's quantiser.
        check_quantiser("neon", rng)
    print(f"{sets[0]}: passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
