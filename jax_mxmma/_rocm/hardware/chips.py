"""The table of chips. Figures are from AMD's ISA guides and white papers unless marked."""

import dataclasses

from jax_mxmma._core.problem import UnsupportedError

KIB = 1024
SIMDS_PER_UNIT = 4
LINE_BYTES = 128
SWIZZLE_LANES = 32  # `ds_swizzle` exchanges words within groups of this many.
MAX_THREADS = 1024  # Of a workgroup.
THREAD_LIMIT = 1 << 32  # A launch has fewer.
# A workgroup reaches its rows through 32-bit offsets, whose top bit marks a masked lane.
SPAN_LIMIT = 1 << 31


@dataclasses.dataclass(frozen=True)
class Fit:
    """How a chip's kernels fall short of its peaks. `benchmarks/fit.py` finds these."""

    launch_microseconds: float = 2.5  # The wait for its first loads included.
    pace: float = 1  # The share of its peak rate that everything but memory reaches.
    memory: float = 1  # The share that memory reaches.


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    family: str  # Names its rows in the instruction table.
    units: int  # What one workgroup runs on: a compute unit, or a pair of them from RDNA on.
    dies: int  # Workgroups are dealt to the dies in turn, and each die has its own L2 cache.
    clock_ghz: float
    memory_tb_per_s: float
    wave_sizes: tuple[int, ...]  # The default comes first.
    registers: int  # The most that one lane can use, accumulation registers included.
    simd_register_bytes: int
    simd_waves: int
    lds_bytes: int  # The most that one workgroup can use.
    unit_lds_bytes: int
    lds_banks: int
    largest_tile: int  # In elements of the result: what 256 threads manage without spilling.
    # The lanes whose 16-byte LDS reads are served together, as a basis under XOR, where they are
    # not simply consecutive. Measured by the HipKittens project.
    wide_read_basis: tuple[int, ...] = ()
    has_accumulation_registers: bool = False  # Half of `registers`, of no use to the vector ALU.
    buffer_flags: int = 0  # The last word of a descriptor for raw, range-checked access.
    loads_to_lds: bool = False  # Whether 16 bytes a lane can bypass the registers.
    loads_tensors: bool = False  # Whether one instruction can copy a whole tile to LDS.
    converts_mx: bool = False  # Whether one instruction scales FP4, FP6 or FP8 to bfloat16.
    widens_mx: bool = False  # Whether one makes bfloat16 of 8 or 16, and one multiplies 2 of those.
    has_fnuz: bool = False  # Whether its FP8 is the FNUZ kind.
    # How many float32 one makes of FP8. LLVM cannot assemble its own text for gfx12's pairs.
    converted_fp8: int = 1
    has_maximum: bool = True  # Whether it has IEEE's maximum of floats, which NaN wins.
    # The cache policy for data that is read once: by loads of parts of lines, and of whole ones.
    read_once_policies: tuple[int, int] = (5, 1)  # RT_NT and NT.
    # For estimates only. On gfx12 the rates of LDS, and of L2 to one unit, are assumed.
    simd_lanes: int = 16  # How many lanes of a vector instruction it does in a cycle.
    lds_bytes_per_cycle: int = 256
    l1_lines: int = 32 * KIB // LINE_BYTES
    l2_bytes_per_cycle: int = 64  # To one unit.
    l2_share: int = 64  # The same, while all units load.
    has_separate_matrix_unit: bool = True  # Whether vector instructions run beside it.
    fit: Fit = Fit()

    def with_units(self, units: int) -> "Chip":
        """This chip with fewer units, as in a smaller GPU or one partition of a GPU."""
        dies = min(self.dies, max(1, round(self.dies * units / self.units)))
        return dataclasses.replace(self, units=units, dies=dies)


_DWORD_FORMAT = 7 << 12 | 4 << 15
_CDNA_READ_ONCE = (0, 2)  # With `nt`, L1 keeps no line for the load of its other part.
_CHECK_RAW_OFFSET = 3 << 28 | 1 << 24

_GFX1201 = Chip(
    "gfx1201", "rdna4", units=32, dies=1, clock_ghz=2.97, memory_tb_per_s=0.64,
    wave_sizes=(32, 64), registers=256, simd_register_bytes=192 * KIB, simd_waves=16,
    lds_bytes=64 * KIB, unit_lds_bytes=128 * KIB, lds_banks=32, largest_tile=128 * 128,
    buffer_flags=_DWORD_FORMAT | _CHECK_RAW_OFFSET,
    simd_lanes=32, has_separate_matrix_unit=False,
    fit=Fit(2.7, 0.72, 0.88),
)  # fmt: skip
_GFX1250 = Chip(
    "gfx1250", "cdna5", units=256, dies=8, clock_ghz=2.4, memory_tb_per_s=23.3,
    wave_sizes=(32,), registers=1024, simd_register_bytes=128 * KIB, simd_waves=16,
    lds_bytes=320 * KIB, unit_lds_bytes=320 * KIB, lds_banks=64, largest_tile=128 * 256,
    simd_lanes=32, lds_bytes_per_cycle=512, l1_lines=64 * KIB // LINE_BYTES,
    l2_bytes_per_cycle=128, l2_share=88, loads_tensors=True, widens_mx=True,
    fit=Fit(3.62, 0.67, 0.44),
)  # fmt: skip
CHIPS = {
    chip.name: chip
    for chip in (
        Chip(
            "gfx942", "cdna3", units=304, dies=8, clock_ghz=2.1, memory_tb_per_s=5.3,
            wave_sizes=(64,), registers=512, simd_register_bytes=128 * KIB, simd_waves=8,
            lds_bytes=64 * KIB, unit_lds_bytes=64 * KIB, lds_banks=32, largest_tile=128 * 256,
            wide_read_basis=(1, 2, 20), lds_bytes_per_cycle=128, l2_share=54,
            has_accumulation_registers=True, buffer_flags=_DWORD_FORMAT, has_maximum=False,
            read_once_policies=_CDNA_READ_ONCE, has_fnuz=True, converted_fp8=2,
            fit=Fit(3.87, 0.5, 0.61),
        ),
        Chip(
            "gfx950", "cdna4", units=256, dies=8, clock_ghz=2.4, memory_tb_per_s=8.0,
            wave_sizes=(64,), registers=512, simd_register_bytes=128 * KIB, simd_waves=8,
            lds_bytes=160 * KIB, unit_lds_bytes=160 * KIB, lds_banks=64, largest_tile=256 * 256,
            wide_read_basis=(1, 2, 12, 20), buffer_flags=_DWORD_FORMAT,
            has_accumulation_registers=True, loads_to_lds=True, converts_mx=True,
            read_once_policies=_CDNA_READ_ONCE, converted_fp8=2,
            fit=Fit(4.24, 0.57, 0.71),
        ),
        # Half a gfx1201. Its clock and bandwidth are the RX 9060 XT's.
        dataclasses.replace(
            _GFX1201, name="gfx1200", units=16, clock_ghz=3.13, memory_tb_per_s=0.32
        ),
        _GFX1201,
        _GFX1250,
        # Its first silicon, A0, as ROCm names it.
        dataclasses.replace(
            _GFX1250, name="gfx1250-strict", family="cdna5-strict", widens_mx=False,
            converted_fp8=0,
        ),
    )
}  # fmt: skip


def chip_name(target: str) -> str:
    """`gfx942`, from a target as ROCm prints it: `amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-`.

    Our code objects run under every setting of those features.
    """
    return target.removeprefix("amdgcn-amd-amdhsa--").partition(":")[0]


def find_chip(name: str | Chip) -> Chip:
    """A name stands for the largest product with that chip."""
    if isinstance(name, Chip):
        return name
    if name not in CHIPS:
        raise UnsupportedError(f"there are no kernels for {name!r}, only for {', '.join(CHIPS)}")
    return CHIPS[name]
