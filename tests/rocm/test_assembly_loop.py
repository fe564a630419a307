"""What can be counted in the compiled kernels. `benchmarks/spills.py` compiles many more."""

import itertools
import re

import pytest
from simulated import generate, make_problem

from jax_mxmma._core.formats import BF16, F32
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

# The tiles along M are no multiple of the four that run together.
RAGGED = (8191 + 256, 8001, 2912)
CUBE = (8192, 8192, 8192)


def compiled(chip, a, b, shape, **fields):
    return compile_kernel(generate(make_problem(a, b, *shape, **fields), chip)).assembly


def by_default(chip, a, b, shape, **fields):
    """What a call gets, on whichever route."""
    choice = selecting.select(make_problem(a, b, *shape, **fields), chip)
    return compile_kernel(choice.kernel()).assembly


def assert_no_spills(text):
    resources = assembly.resources(text)
    assert (resources.spills, resources.scratch_bytes) == (0, 0)


@pytest.mark.parametrize(
    "format, shape, limit",
    [
        ("mxfp4", (8192, 8192, 8192), 0.81),
        ("mxfp8_e4m3", (8192, 8192, 8192), 1.6),
        ("mxfp8_e4m3", RAGGED, 1.8),
    ],
)
def test_the_main_loop_on_gfx950_is_as_tight_as_assembly(format, shape, limit):
    text = compiled("gfx950", format, format, shape)
    assert_no_spills(text)
    loop = assembly.main_loop(text)
    mix = assembly.mix(loop)
    products = {each.mnemonic for each in loop if each.kind == "matrix"}
    assert products == {"v_mfma_scale_f32_16x16x128_f8f6f4"}
    assert len(loop) - mix["matrix"] <= limit * mix["matrix"]
    assert not {"accumulator move", "scratch"} & set(mix)

    # Two tiles a trip: 64 KiB of data 16 bytes a lane, and the scales 4 bytes a lane.
    loads = [each.mnemonic for each in loop if each.kind == "load to LDS"]
    assert loads.count("buffer_load_dwordx4") == 2 * 65536 // (256 * 16)
    assert loads.count("buffer_load_dword") == len(loads) - 32 <= 8 - mix["load"]

    # The wait before a barrier leaves in flight every load since the one that freed their stage.
    text = "\n".join(each.text for each in loop)
    events = synchronisation(text, r"offen (?:offset:\d+ )?lds", r"vmcnt\((\d+)\)", "s_barrier")
    barriers = [at for at, event in enumerate(events) if event == "barrier"]
    assert len(barriers) == 4
    for freed, arrived in (barriers[:2], barriers[2:]):
        assert events[arrived - 1] == events[freed:arrived].count("load") > 0


@pytest.mark.parametrize(
    "stages, turn",
    [(2, ["barrier", "load", "load", 2, "barrier"]), (3, [2, "barrier", "load", "load"])],
)
def test_gfx1250_waits_for_no_tensor_but_the_next_tiles(stages, turn):
    config = KernelConfig(tile_m=256, tile_n=256, stages=stages)
    kernel = generate(make_problem("mxfp4", "mxfp4", *CUBE, BF16), "gfx1250", config)
    loop = assembly.main_loop(compile_kernel(kernel).assembly)
    events = synchronisation(
        "\n".join(each.text for each in loop), "tensor_load", r"tensorcnt 0x(\d)\b", "barrier_wait"
    )
    assert events == turn * stages


def synchronisation(text, load, wait, barrier):
    """The order of loads straight to LDS, of waits for them and of barriers."""
    events = re.finditer(rf"(?P<load>{load})|{wait}|(?P<barrier>{barrier})", text)
    return [event.lastgroup or int(event[2]) for event in events]


@pytest.mark.parametrize(
    "a, b, shape",
    [
        ("mxfp4", "mxfp4", (8192, 8192, 8192)),
        ("mxfp8_e4m3", "mxfp6_e2m3", (1, 8192, 8192)),
        ("bfloat16", "nvfp4", (64, 8192, 8192)),
    ],
)
def test_llvm_keeps_the_order_that_the_simulator_checked(a, b, shape):
    """A wait counts loads, so one that LLVM moved or dropped would be a race on a device alone."""
    kernel = generate(make_problem(a, b, *shape), "gfx950")
    written = synchronisation(kernel.source, r"async\.lds", r"wait load\((\d+)\)", "lds_barrier")
    text = compile_kernel(kernel).assembly
    found = synchronisation(text, r"offen (?:offset:\d+ )?lds", r"vmcnt\((\d+)\)", "s_barrier")

    def ours(events):
        """LLVM adds waits of its own, for scales that go through registers."""
        return [x for x, y in itertools.pairwise(events) if isinstance(x, str) or y == "barrier"]

    assert ours(found) == ours(written)
    assert {"load", "barrier", 0} < set(written)


def test_one_register_holds_the_scales_of_two_instructions():
    loop = assembly.main_loop(compiled("gfx950", "mxfp4", "mxfp4", (8192, 8192, 8192)))
    assert sum("op_sel:[1,1,0]" in each.text for each in loop) == assembly.mix(loop)["matrix"] // 2


@pytest.mark.parametrize("out", [F32, BF16], ids=lambda out: out.name)
def test_results_are_stored_16_bytes_a_lane(out):
    text = compiled("gfx950", "mxfp4", "mxfp4", (8191, 8000, 256), out=out)
    stores = {each.mnemonic for each in assembly.instructions(text) if each.kind == "store"}
    assert stores == {"buffer_store_dwordx4"}


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201", "gfx1250"])
@pytest.mark.parametrize(
    "a, b, sparse",
    [
        ("mxfp8_e5m2", "mxfp6_e2m3", False),
        ("mxfp8_e4m3", "mxfp4", False),
        ("bfloat16", "mxfp4", False),
        ("float32", "mxint8", False),
        ("bfloat16", "bfloat16", False),
        ("float16", "float16", True),
        ("uint8", "int8", True),
    ],
)
def test_large_kernels_load_16_bytes_a_lane_ahead_of_need_and_do_not_spill(chip, a, b, sparse):
    text = by_default(chip, a, b, RAGGED, sparse=sparse)
    assert_no_spills(text)
    loop = assembly.main_loop(text)
    loads = [each.mnemonic for each in loop if each.kind.startswith("load")]
    wide = sum(mnemonic.endswith(("dwordx4", "b128")) for mnemonic in loads)
    tensors = loads.count("tensor_load_to_lds")
    # The rest are the words of scales or positions.
    narrow = sum(mnemonic.endswith(("dword", "dwordx2", "b32", "b64")) for mnemonic in loads)
    assert wide + tensors + narrow == len(loads)
    assert tensors or wide >= max(1, 2 * narrow)
    # A trip has at most three tiles, and a load has over half of one tile's products to arrive in.
    assert 6 * assembly.least_overlap(loop) > assembly.mix(loop)["matrix"]


@pytest.mark.parametrize("k", [128, 256, 384])
def test_the_fullest_kernel_does_not_spill_when_its_loop_is_short_or_absent(k):
    assert_no_spills(compiled("gfx950", "mxfp8_e4m3", "mxfp8_e4m3", (8191, 8001, k), out=BF16))


@pytest.mark.parametrize("sparse", [False, True])
def test_e5m2_never_reaches_the_fnuz_instructions_of_gfx942(sparse):
    text = compiled("gfx942", "float8_e4m3fn", "float8_e5m2", (16, 16, 64), sparse=sparse)
    mnemonics = {each.mnemonic for each in assembly.instructions(text)}
    assert any(re.match(r"v_s?mfmac?_f32_.*_bf16", mnemonic) for mnemonic in mnemonics)
    assert not any(re.search("mfma.*fp8|bf8", mnemonic) for mnemonic in mnemonics)
