"""Keeps a seeded sample of each slow test's combinations. `--sweep` runs them all."""

import collections
import random

# How many cases of one test are kept, by its name or else its file. For each `backend` or `gpu`.
CASES = {
    "test_conformance.py": 1,
    "test_conformance.py::test_pairs_of_formats": 16,
    "test_across.py": 2,
    "test_across.py::test_every_format": 8,
    "test_epilogue.py": 2,
    "test_few_rounded_rows.py": 1,
    "test_finite.py": 3,
    "test_new_format.py": 4,
    "test_integer_formats.py": 3,
    "test_scale_range.py": 1,
    "test_float_scales.py": 2,
    "test_experts.py": 3,
    "test_experts_sharding.py": 3,
    "test_experts_training.py": 3,
    "test_sharding.py": 3,
    "test_mxarray.py": 6,
    "test_updates.py": 3,
    "test_caches.py": 3,
    "test_caches.py::test_a_write_keeps_the_cache_packed": 10,
    "test_serving.py": 12,
    "test_control_flow.py": 3,
    "test_habits.py": 7,
    "test_scale_search.py": 1,
    "test_remat.py": 9,
    "test_matrix_units.py": 7,
    "test_quantize_model.py": 1,
    "test_guided.py": 1,
    "test_gemm.py": 8,
    "test_gemm_float_scales.py": 6,
    "test_across_kernel.py": 3,
    "test_across_kernel.py::test_every_format_with_any_plan": 12,
    "test_heads.py": 4,
    "test_few_rows.py": 4,
    "test_few_rows_rounding.py": 3,
    "test_few_rows_rounding.py::test_the_sums_are_those_of_quantised_rows": 6,
    "test_mending.py": 4,
    "test_gemm_integers.py": 2,
    "test_gemm_integers.py::test_every_row_with_any_plan_of_either_route": 10,
    "test_expansion.py": 1,
    "test_hazards.py": 1,
    "test_assembly_loop.py": 8,
    "test_quantize_bits.py": 6,
    "test_quantize_kernel.py": 8,
    "test_quantize_kernels.py": 12,
    "test_quantize_kernels.py::test_blocks_restart_at_each_cut": 4,
    "test_quantize_kernels.py::test_groups_of_integers": 4,
    "test_across_kernels.py": 6,
    "test_across_kernels.py::test_every_format_on_every_route": 20,
    "test_kernels.py": 40,
    "test_kernels.py::test_integer_weights_on_every_route": 16,
    "test_cuda_products.py": 5,
    "test_cuda_products.py::test_every_format_on_every_route": 28,
    "test_cuda_across.py": 1,
    "test_cuda_across.py::test_formats_on_every_route": 5,
    "test_cuda_across.py::test_heads_behind_positions_along": 3,
    "test_cuda_integers.py": 1,
    "test_cuda_integers.py::test_every_format_in_both_kernels": 4,
    "test_cuda_quantize.py": 4,
    "test_cuda_quantize.py::test_blocks_restart_at_each_cut": 2,
    "test_cuda_quantize.py::test_a_sample_of_problems": 22,
    "test_cuda_compile.py": 3,
    "test_cuda_compile.py::test_products": 16,
    "test_cuda_compile.py::test_integer_products": 1,
    "test_cuda_compile.py::test_quantising_with_cuts": 1,
    "test_cuda_compile.py::test_products_across_blocks": 1,
}
# These compile slowly, and tests/rocm and tests/cuda cover what is their own. They share a sample.
SLOW_BACKENDS = ("simulate:gfx942", "simulate:gfx1201", "simulate:gfx1250", "simulate:sm_80")
# These differ only in a type, and share a sample too, except in tests marked `extremes`.
XLA_BACKENDS = ("xla", "xla:bfloat16")
# Child processes and xdist's workers inherit the seed through this variable.
SEED_VARIABLE = "MXMMA_SAMPLE_SEED"


def left_out(items, seed, most):
    """The items that `seed` does not draw. `most`, if given, bounds the cases of each test."""
    tests = collections.defaultdict(list)
    for item in items:
        # An AMD GPU runs every case, since none has ever been run on one.
        is_on_amd = getattr(item.get_closest_marker("device"), "args", None) == ()
        is_whole = is_on_amd or item.get_closest_marker("unsampled")
        if item.path.name in CASES and hasattr(item, "callspec") and not is_whole:
            params = item.callspec.params
            backend = params.get("backend") or params.get("gpu")
            if item.path.name == "test_cuda_compile.py":
                backend = params["chip"]
            backend = SLOW_BACKENDS if backend in SLOW_BACKENDS else backend
            if backend in XLA_BACKENDS and not item.get_closest_marker("extremes"):
                backend = XLA_BACKENDS
            tests[item.path.name, item.originalname, backend].append(item)
    for (file, name, backend), cases in tests.items():
        count = CASES.get(f"{file}::{name}", CASES[file])
        count = min(count, most or count) // (1 + (backend in (SLOW_BACKENDS, "card")))
        random.Random(f"{seed} {name} {backend}").shuffle(cases)
        yield from cases[max(count, 1) :]
