"""The simulator's float arithmetic and narrowing, against values worked out from the ISA guides."""

import numpy as np
import pytest
from lanewise import run_lanes

from jax_mxmma._rocm.simulator import SimulationError


def run(chip, body, result_bytes=4, **operands):
    """Every lane has the same float32 operands. Gives the first lane's result."""
    typed = {
        name: (f"vector<{len(x)}xf32>" if np.ndim(x) else "f32", np.tile(np.float32(x), (64, 1)))
        for name, x in operands.items()
    }
    return run_lanes(chip, body, result_bytes, typed).outputs["result"][:result_bytes]


def test_a_fused_product_rounds_once():
    """The sum is just below a tie, and float64 alone would round it to the tie."""
    body = "%result = llvm.intr.fma(%a, %b, %c) : (f32, f32, f32) -> f32"
    a, b, c = 2.0**-24 * (1 + 2.0**-23), 1 - 2.0**-23, 1 + 2.0**-23
    assert run("gfx950", body, a=a, b=b, c=c).view(np.float32) == c


PAIR = """%old = arith.constant 0x11223344 : i32
    %result = "rocdl.cvt.scalef32.pk.fp4.f32"(%old, %a, %b, %scale) {dstSelIndex = 2 : i32}
        : (i32, f32, f32, f32) -> i32"""


def test_a_pair_saturates_into_one_byte():
    assert run("gfx950", PAIR, a=5, b=-100, scale=2.0).view(np.uint32) == 0x11F43344


def test_a_scale_that_chips_read_differently_spoils_the_result():
    assert run("gfx950", PAIR, a=5, b=-100, scale=3.9).view(np.uint32) != 0x11F43344


def test_another_chips_conversion_is_a_fault():
    with pytest.raises(SimulationError, match="gfx1250 has no such conversion"):
        run("gfx1250", PAIR, a=1, b=1, scale=1)


@pytest.mark.parametrize(("chip", "word"), [("gfx1201", 0x7F80), ("gfx942", 0x8000)])
def test_fp8_overflows_to_nan_and_fnuz_has_no_negative_zero(chip, word):
    body = """%result = "rocdl.cvt.pk.fp8.f32"(%a, %b, %zero) {wordSel = false}
        : (f32, f32, i32) -> i32"""
    assert run(chip, body, a=-0.0, b=500).view(np.uint32) == word


def test_two_sources_of_fp6_take_turns():
    body = """%result = "rocdl.cvt.scalef32.2xpk16.fp6.f32"(%a, %b, %scale)
        : (vector<16xf32>, vector<16xf32>, f32) -> vector<6xi32>"""
    result = run("gfx950", body, 24, a=[0.125] * 16, b=[-0.0] * 16, scale=1)
    assert result.tobytes() == bytes([0x01, 0x18, 0x80]) * 8


def test_a_swizzle_stays_within_32_lanes():
    body = """%pattern = arith.constant 0x441F : i32
        %result = "rocdl.ds_swizzle"(%lane, %pattern) : (i32, i32) -> i32"""
    lanes = np.arange(64, dtype=np.uint32)
    result = run_lanes("gfx950", body, 4, {"lane": ("i32", lanes)}).outputs["result"]
    np.testing.assert_array_equal(result.view(np.uint32), lanes ^ 17)
