"""JAX's real ROCm plugin compiles every public call and preset at real layer sizes."""

import itertools
import random
import re

import pytest
from rocm.plugin.cases import CASES, PRESETS, Layer
from rocm.plugin.compiling import compile_case
from rocm.plugin.hlo import Launch, kernel_names, launches

import jax_mxmma as mx

CHIPS = ("gfx942", "gfx950", "gfx1201")
LAYERS = (Layer(8192, 4096, 14336), Layer(8192, 2880, 5760))
# The plugin crashes on these if XLA may fuse a transpose into quantising or its inverse.
KNOWN_CRASHES = {
    "train_xla": ("gfx950", Layer(4096, 4096, 4096)),
    "dequantize_columns": ("gfx942", LAYERS[1]),
    "dequantize_transposed": ("gfx950", LAYERS[1]),
    "quantize_xla_columns": ("gfx950", Layer(8192, 8192, 8192)),
}
CUBE = Layer(8192, 8192, 8192)
# The most launches and MiB of traffic, on gfx950. A step's least is 6 and 1176 in FP4.
BUDGETS = [
    ("train_mxfp4", CUBE, 7, 1180),
    ("train_flax", CUBE, 7, 1180),
    ("train_mxfp8", CUBE, 6, 1565),
    ("train_mxfp8", LAYERS[1], 6, 680),
    ("train_nvfp4", CUBE, 13, 3125),
    ("matmul_a_format", CUBE, 2, 490),
    ("matmul_a_format_nvfp4", CUBE, 4, 1140),
    ("matmul_one_row", CUBE, 1, 35),
    ("matmul_16_rows", LAYERS[1], 1, 10),
    ("matmul_a_format_one_row", CUBE, 1, 35),
    ("matmul_a_format_nvfp4_one_row", CUBE, 1, 37),
    ("gather_a_format", LAYERS[1], 1, 270),
    ("across", LAYERS[1], 1, 144),
    ("across_experts", LAYERS[1], 2, 404),
    ("cached_keys", LAYERS[1], 1, 18),
    ("cached_values", LAYERS[1], 1, 18),
    ("grouped", LAYERS[1], 2, 495),
    ("gather", LAYERS[1], 1, 270),
    ("train_experts_mxfp8", LAYERS[1], 9, 4685),
    ("quantize_fp8_row", CUBE, 1, 193),
    ("quantize_fp8_row_columns", CUBE, 3, 325),
    ("quantize_fp8_tensor", CUBE, 2, 321),
    ("gather_layer", LAYERS[1], 1, 495),
]


def pytest_generate_tests(metafunc):
    if "chip" not in metafunc.fixturenames:
        return
    everywhere = list(itertools.product(CHIPS, LAYERS))
    runs = []
    for name in CASES:
        # Seeded by name, so that a new case leaves the others where they were.
        places = [KNOWN_CRASHES.get(name) or random.Random(name).choice(everywhere)]
        if name in {budget[0] for budget in BUDGETS}:
            places = []
        if metafunc.config.getoption("plugin_sweep"):
            places += everywhere
        runs += [(name, *place) for place in dict.fromkeys(places)]
    metafunc.parametrize(("name", "chip", "layer"), runs, ids=str)


def essential_kernels(hlo):
    """Whether a product also has an expansion depends on the chip and the size."""
    names = kernel_names(hlo)
    expansions = sum(name.startswith("expand_") for name in names)
    assert expansions == sum(name.endswith("_expanded") for name in names)
    return len(names) - expansions


def test_compiles(placeholder_libraries, name, chip, layer):
    hlo = compile_case(name, chip, layer, placeholder_libraries)
    assert launches(hlo) and essential_kernels(hlo) == CASES[name].kernels
    assert "all-gather" not in hlo


@pytest.mark.parametrize(("name", "layer", "most_launches", "most_mib"), BUDGETS, ids=str)
def test_launches_and_traffic(placeholder_libraries, name, layer, most_launches, most_mib):
    hlo = compile_case(name, "gfx950", layer, placeholder_libraries)
    found = launches(hlo)
    assert essential_kernels(hlo) == CASES[name].kernels
    assert len(found) <= most_launches
    assert sum(x.operand_bytes + x.result_bytes for x in found) <= most_mib * 2**20


def test_every_preset_is_a_case():
    with pytest.raises(ValueError) as error:
        mx.Recipe.preset("")
    assert set(re.findall(r"'(\w+)'", str(error.value))) == set(PRESETS)


def test_launches_are_read_with_their_bytes():
    hlo = """HloModule jit_f

%fused (p: bf16[4,64]) -> bf16[4,64] {
  %p = bf16[4,64]{1,0} parameter(0)
  ROOT %negate = bf16[4,64]{1,0} negate(%p)
}

ENTRY %main (x.1: bf16[4,64], w: s4[8,64]) -> f32[] {
  %x.1 = bf16[4,64]{1,0} parameter(0), metadata={op_name="x"}
  %w = s4[8,64]{1,0:E(4)} parameter(1)
  %both = (f8e4m3fn[4,64]{1,0}, /*index=1*/pred[4,2]{1,0}) fusion(%x.1, %x.1), calls=%fused
  %data = f8e4m3fn[4,64]{1,0} get-tuple-element(%both), index=0
  ROOT %call.2 = f32[] custom-call(%data, /*index=1*/%w), custom_call_target="ours"
}
"""
    assert launches(hlo) == [Launch("both", "fusion", 512, 264), Launch("call.2", "ours", 512, 4)]
