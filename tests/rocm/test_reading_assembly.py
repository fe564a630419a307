import pytest

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

# The main loop is entered in its middle, and one of its blocks lies after the program's end.
LOOPS = """
product:
	v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], 0
.LBB0_1:
	v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
	s_cbranch_scc1 .LBB0_1
	s_branch .LBB0_3
.LBB0_2:
	;;#ASMSTART
	s_waitcnt vmcnt(2) ; a comment
	;;#ASMEND
	v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
	.p2align	5, , 4
.LBB0_3:
	v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]
	s_cbranch_scc0 .LBB0_4
	global_store_dword v0, v1, s[2:3]
	s_endpgm
.LBB0_4:
	ds_read_b128 v[0:3], v4
	s_branch .LBB0_2
"""


def test_the_main_loop_has_the_most_matrix_instructions():
    loop = assembly.main_loop(LOOPS)
    assert assembly.mix(loop) == {"matrix": 2, "wait": 1, "scalar": 2, "LDS read": 1}
    assert (loop[0].text, loop[0].mnemonic) == ("s_waitcnt vmcnt(2)", "s_waitcnt")
    assert len(assembly.instructions(LOOPS)) == 12


def test_the_main_loop_is_an_innermost_one():
    nested = LOOPS.replace("product:", ".LBB0_0:").replace(
        "s_endpgm", "s_cbranch_vccz .LBB0_0\n s_endpgm"
    )
    assert assembly.main_loop(nested) == assembly.main_loop(LOOPS)


def test_a_loop_with_no_matrix_instruction_is_not_a_main_loop():
    assert assembly.main_loop(LOOPS.replace("v_mfma", "v_other")) == []


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("v_mfma_scale_f32_16x16x128_f8f6f4 a[0:3], v[0:3], v[4:7], a[0:3], v8, v9", "matrix"),
        ("v_swmmac_f32_16x16x32_f16 v[0:7], v[8:11], v[12:19], v20", "matrix"),
        ("v_accvgpr_read_b32 v0, a0", "accumulator move"),
        ("buffer_load_dwordx4 v0, s[0:3], 0 offen lds", "load to LDS"),
        ("global_load_lds_dwordx4 v[0:1], off", "load to LDS"),
        ("global_load_async_to_lds_b128 v0, v1, s[0:1]", "load to LDS"),
        ("buffer_load_dwordx4 v[0:3], v0, s[0:3], 0 offen", "load"),
        ("scratch_load_dword v0, off, off", "scratch"),
        ("ds_store_b128 v0, v[0:3]", "LDS write"),
        ("ds_bpermute_b32 v0, v1, v2", "other"),
        ("s_barrier_wait -1", "barrier"),
        ("s_wait_dscnt 0x0", "wait"),
    ],
)
def test_kinds(text, kind):
    assert assembly.Line(text).kind == kind


@pytest.mark.parametrize(
    ("wait", "expected"),
    [
        ("s_waitcnt vmcnt(0) lgkmcnt(1)", 0),
        ("s_waitcnt vmcnt(1)", 2),
        ("s_wait_loadcnt 0x2", 4),
        ("s_wait_loadcnt_dscnt 0x102", 2),
    ],
)
def test_a_wait_needs_the_oldest_loads(wait, expected):
    loop = ["buffer_load_b32 v0", wait, "v_wmma_f32 v1", "s_waitcnt lgkmcnt(0)", "v_wmma_f32 v1"]
    assert assembly.least_overlap([*map(assembly.Line, loop)]) == expected


@pytest.mark.parametrize(("chip", "wave_size"), [("gfx950", 64), ("gfx1201", 32)])
@pytest.mark.parametrize("live", [16, 288])
def test_resources_show_lds_and_spills(chip, wave_size, live):
    """Volatile accesses keep `live` values in registers, and 1024 threads leave room for fewer."""
    loads = "".join(f"%v{n} = llvm.load volatile %p : !llvm.ptr -> i32\n" for n in range(live))
    stores = "".join(f"llvm.store volatile %v{n}, %p : i32, !llvm.ptr\n" for n in range(live))
    source = f"""gpu.module @module {{
      llvm.mlir.global internal @tile() {{addr_space = 3 : i32}} : !llvm.array<768 x i8>
      gpu.func @hoard(%p: !llvm.ptr) kernel
          attributes {{known_block_size = array<i32: 1024, 1, 1>}} {{
        {loads}{stores}
        %tile = llvm.mlir.addressof @tile : !llvm.ptr<3>
        llvm.store volatile %v0, %tile : i32, !llvm.ptr<3>
        gpu.return
      }}
    }}"""
    text = compile_kernel(
        Kernel(source, "hoard", chip, wave_size, (1, 1, 1), 1024, (), ())
    ).assembly
    used = assembly.resources(text)
    assert used.lds_bytes == 768
    assert live <= used.vector_registers + used.spills < live + 32
    assert (used.spills > 0) == (used.scratch_bytes > 0) == (live > 256)
