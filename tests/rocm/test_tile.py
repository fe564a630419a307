import dataclasses

import numpy as np
import pytest

from jax_mxmma._core.formats import BF16, E2M1, E4M3, E8M0, F16
from jax_mxmma._rocm.hardware.instructions import INSTRUCTIONS
from jax_mxmma._rocm.hardware.layout import Layout, interleave
from jax_mxmma._rocm.ir import emit, tile

CDNA4 = {row.mnemonic: row for row in INSTRUCTIONS["cdna4"]}
SCALED = CDNA4["v_mfma_scale_f32_16x16x128_f8f6f4"]
TALL = CDNA4["v_mfma_scale_f32_32x32x64_f8f6f4"]
SPARSE = CDNA4["v_smfmac_f32_16x16x64_f16"]


def fragment(element, layout):
    words = max(1, layout.count * (element.bits if element else 2) // 32)
    return tile.Fragment(emit.constant(0, emit.vector(words, "i32")), element, layout)


def scaled_product(**replaced):
    def body(arguments):
        operands = {
            "a": (E2M1, SCALED.a.layouts[E2M1]),
            "a_scale": (E8M0, SCALED.a.scales),
            "b": (E4M3, SCALED.b.layouts[E4M3]),
            "b_scale": (E8M0, SCALED.b.scales),
            "c": (SCALED.accumulator, SCALED.result),
        } | replaced
        fragments = {name: fragment(*operand) for name, operand in operands.items()}
        c = dataclasses.replace(tile.zeros(SCALED), layout=fragments.pop("c").layout)
        product = tile.Mma(SCALED, fragments["a"], fragments["b"], c)
        product.scaled(fragments["a_scale"], fragments["b_scale"], selector=2)

    return emit.kernel_module("product", ["out"], 64, 256, 0, body)


def test_fragments_that_agree_make_one_instruction():
    assert scaled_product().count("amdgpu.scaled_mfma 16x16x128") == 1


@pytest.mark.parametrize(
    "name, operand, found, expected",
    [
        ("a", (BF16, SCALED.a.layouts[E2M1]), "bf16", "e4m3 or e5m2"),
        ("b", (E4M3, SCALED.b.layouts[E2M1]), "run=32", "run=16"),
        ("b", (E2M1, TALL.b.layouts[E2M1]), "lanes=32", "lanes=16"),
        ("c", (SCALED.accumulator, TALL.result), "lanes=32", "lanes=16"),
        ("a_scale", (E4M3, SCALED.a.scales), "e4m3", "e8m0"),
        ("b_scale", (E8M0, SCALED.b.scales.widened(2)), "count=2", "count=1"),
    ],
)
def test_a_mismatch_names_both_sides(name, operand, found, expected):
    with pytest.raises(TypeError, match=f"^{name[0]}.* holds .*{found}.* takes .*{expected}"):
        scaled_product(**{name: operand})


def test_scales_are_not_taken_for_an_index():
    def body(arguments):
        a, b = fragment(F16, SPARSE.a.layouts[F16]), fragment(F16, SPARSE.b.layouts[F16])
        index = fragment(E8M0, SPARSE.a.index)
        tile.Mma(SPARSE, a, b, tile.zeros(SPARSE)).sparse(index, clamp=False, reuse=(False, False))

    with pytest.raises(TypeError, match=r"index holds e8m0.* takes positions"):
        emit.kernel_module("product", ["out"], 64, 256, 0, body)


def test_a_layout_deals_runs_to_groups_in_their_turns():
    layout = Layout(lanes=16, turns=(0, 2, 1, 3), run=2, count=4)
    assert (layout.rows, layout.columns, list(layout.run_starts)) == (16, 16, [0, 8])
    assert list(layout.first_column(np.array([5, 16, 47, 63]))) == [0, 4, 2, 6]
    with pytest.raises(ValueError, match="whole runs"):
        Layout(lanes=16, turns=(0, 1), run=3, count=4)


def test_interleaving_merges_stretches_a_unit_at_a_time():
    merged = np.empty(16, "U1")
    merged[interleave(np.arange(16), length=4, unit=2, ways=2)] = list("abcdABCDefghEFGH")
    assert "".join(merged) == "abABcdCDefEFghGH"
