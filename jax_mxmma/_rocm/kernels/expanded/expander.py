"""The kernel that expands operands to bfloat16 in memory. Each wave works through one row."""

import functools
import math

from jax_mxmma._core.formats import BF16, E8M0
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import SIMDS_PER_UNIT
from jax_mxmma._rocm.hardware.instructions import MX_BLOCK
from jax_mxmma._rocm.ir import bands, decode, emit, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.kernels.expanded.plan import Expansion

_STORE_BYTES = 16
_PER_STORE = 8 * _STORE_BYTES // BF16.bits
_STORES_A_TRIP = 8  # The loads for all of them are in flight together.


@functools.lru_cache(maxsize=256)
def generate(expansion: Expansion) -> Kernel:
    chip, operands = expansion.chip, expansion.operands
    name = "_".join(["expand", *(expansion.format(x).name for x in operands)])
    names = [x.name for x in (*expansion.inputs, *expansion.outputs)]
    body = functools.partial(_kernel, expansion)
    mlir = emit.kernel_module(name, names, expansion.threads, 0, 0, body)
    launch = chip.wave_sizes[0], (sum(map(expansion.workgroups, operands)), 1, 1), expansion.threads
    return Kernel(mlir, name, chip.name, *launch, expansion.inputs, expansion.outputs)


def _kernel(expansion: Expansion, arguments: dict[str, Value]) -> None:
    thread, wave_size = emit.op("rocdl.workitem.id.x", "i32"), expansion.chip.wave_sizes[0]
    workgroup, wave = emit.op("rocdl.workgroup.id.x", "i32"), emit.uniform(thread) // wave_size
    for operand in expansion.operands:
        row = workgroup * SIMDS_PER_UNIT + wave
        work = functools.partial(_row, expansion, arguments, operand, row, thread % wave_size)
        emit.branch(emit.less(row, expansion.rows(operand)), work)
        workgroup -= expansion.workgroups(operand)  # Those that had work wrap round, past any row.


def _row(
    expansion: Expansion, arguments: dict[str, Value], operand: str, row: Value, lane: Value
) -> None:
    chip, format = expansion.chip, expansion.format(operand)
    wave_size = chip.wave_sizes[0]
    # Past the end of the row, loads give zeros and stores do nothing.
    rows = {
        x.name: tile.Descriptor.at(
            emit.offset(arguments[x.name], emit.widen(row) * x.row_bytes),
            x.row_bytes,
            chip.buffer_flags,
        )
        for x in (*expansion.inputs, *expansion.outputs)
        if x.operand == operand
    }
    # Neighbouring lanes store neighbouring 16 bytes, unless they would then share a word.
    run = MX_BLOCK if format.element.bits == 6 else _PER_STORE
    stores, run_bytes = run // _PER_STORE, format.row_bytes(run)
    steps = -(-expansion.problem.k // (wave_size * run))
    trips = -(-steps * stores // _STORES_A_TRIP)
    steps_a_trip = -(-steps // trips)

    def load(index: Value) -> tuple[Value, Value | None]:
        size = math.gcd(run_bytes, _STORE_BYTES)
        offsets = [index * run_bytes + at for at in range(0, run_bytes, size)]
        words = emit.concatenate([rows[operand].load(size, offset, 0) for offset in offsets])
        if not (scales := rows.get(f"{operand}_scale")):
            return words, None
        return words, emit.convert(
            "extui", scales.load(1, index // (format.block // run), 0), "i32"
        )

    def trip(number: Value, state: list[Value]) -> list[Value]:
        (dropped,) = state
        runs = [(number * steps_a_trip + step) * wave_size + lane for step in range(steps_a_trip)]
        loaded = [load(index) for index in runs]
        tile.keep_order()
        for index, (words, scale) in zip(runs, loaded, strict=True):
            if scale and format.scale == E8M0:
                moderate = emit.constant(0)
                dropped |= bands.dropped(moderate, format, words, scale)
                words, scale = bands.keep(moderate, words, scale)
            for store in range(stores):
                if scale:
                    wide = decode.scaled(chip, format, words, scale, store, stores)
                else:
                    (wide,) = decode.plain(chip, format.element, words, store, stores)
                rows[f"{operand}_wide"].store(wide, (index * stores + store) * _STORE_BYTES)
        return [dropped]

    (dropped,) = emit.repeat(trips, trip, [emit.constant(0)])
    if operand in expansion.marked:
        lanes = emit.count_lanes(emit.less(0, dropped), wave_size)
        rows[f"{operand}_marks"].store(lanes, lane * 4)  # Only the first lane is in range.
