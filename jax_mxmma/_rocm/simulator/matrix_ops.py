"""Turns MLIR's matrix operations into the instructions that they really lower to."""

import re
from typing import Any

import numpy as np

from jax_mxmma._rocm.simulator import matrix, scalars
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.machine import Machine, handles
from jax_mxmma._rocm.simulator.program import Op

# Modifiers that would change the result, and are modelled only when they are off.
_UNMODELLED = ("negateA", "negateB", "negateC", "reducePrecision", "subwordOffset", "cbsz", "modC")
_MNEMONIC = re.compile(r"\.\w+\.(\d+)x(\d+)x(\d+)\.([a-z0-9]+)(?:[._]([a-z0-9]+))?$")


def _registers(op: Op, operands: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    return [
        codes if value.type.scalar == "i1" else scalars.regroup(codes, value.type.bits, 8)
        for codes, value in zip(operands, op.operands, strict=True)
    ]


def _form(machine: Machine, op: Op, *shape_and_types: Any, **kind: bool) -> matrix.Form:
    family = machine.target.family
    if ("mfma" in op.name) != (family == "cdna"):
        raise SimulationError(f"{machine.kernel.chip} has no such instruction")
    for name in _UNMODELLED:
        if (value := op.attributes.get(name)) and "none" not in str(value):
            raise SimulationError(f"{name} = {value} is not modelled")
    m, n, k, a, b = shape_and_types
    if machine.target.is_first_silicon:
        has_short_blocks = kind.get("scaled") and op.operands[3].type.count == 8
        if m == 32 or has_short_blocks or (op.name == "amdgpu.wmma" and k == 128):
            raise SimulationError(f"{machine.kernel.chip} has no such instruction")
    own_fp8 = machine.target.scalar("fp8"), machine.target.scalar("bf8")
    for scalar in (a, b):
        if scalar.startswith("f8") and scalar not in own_fp8:
            raise SimulationError(f"{machine.kernel.chip} would read {scalar} as one of {own_fp8}")
    return matrix.Form(family, machine.kernel.wave_size, m, n, k, a, b, op.type.scalar, **kind)


def _amdgpu_form(
    machine: Machine, op: Op, signs: tuple[bool, bool] = (True, True), **kind: bool
) -> matrix.Form:
    a, b = (
        _with_sign(value.type.scalar, sign) for value, sign in zip(op.operands, signs, strict=False)
    )
    return _form(machine, op, *(op.attributes[axis] for axis in "mnk"), a, b, **kind)


def _with_sign(scalar: str, is_signed: bool) -> str:
    return "u" + scalar if scalars.is_integer(scalar) and not is_signed else scalar


def _whole_wave(machine: Machine, registers: np.ndarray) -> np.ndarray:
    return registers.repeat(machine.shape[2], axis=2) if registers.shape[2] == 1 else registers


def _execute(
    machine: Machine, op: Op, form: matrix.Form, *registers: np.ndarray, **extras: Any
) -> np.ndarray:
    lanes = machine.lanes
    if lanes.count < lanes.active.size:
        whole = lanes.active.all(axis=2)[..., None, None]
        machine.require(whole, "a matrix instruction needs every lane of its wave")
    a, b, c, *index = (_whole_wave(machine, operand) for operand in registers)
    result = matrix.execute(form, a, b, c, *index, **extras)
    return scalars.regroup(result, 8, op.type.bits)


@handles("amdgpu.mfma")
def _mfma(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    if op.attributes["blocks"] != 1 or "none" not in op.attributes["blgp"]:
        raise SimulationError("several blocks and lane permutations are not modelled")
    return _execute(machine, op, _amdgpu_form(machine, op), *_registers(op, operands))


@handles("amdgpu.wmma")
def _wmma(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    signs = "unsignedA" not in op.attributes, "unsignedB" not in op.attributes
    form = _amdgpu_form(machine, op, signs, clamp="clamp" in op.attributes)
    return _execute(machine, op, form, *_registers(op, operands))


@handles("amdgpu.sparse_mfma")
def _sparse_mfma(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    form = _amdgpu_form(machine, op, sparse=True)
    # An index that fills its register has one set, whatever `abid` says.
    index_set = op.attributes["abid"] % op.operands[3].type.count
    return _execute(machine, op, form, *_registers(op, operands), index_set=index_set)


@handles("amdgpu.sparse_wmma")
def _sparse_wmma(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    """MLIR lowers integers as unsigned, and LLVM aborts on any modifier."""
    if modifiers := sorted(op.attributes.keys() - {"m", "n", "k", "wave64"}):
        raise SimulationError(f"MLIR cannot lower {', '.join(modifiers)}")
    form = _amdgpu_form(machine, op, (False, False), sparse=True)
    return _execute(machine, op, form, *_registers(op, operands))


@handles("amdgpu.scaled_mfma")
def _scaled_mfma(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    registers = _registers(op, operands)
    # With two constant zeros LLVM selects the unscaled instruction.
    unscaled = all(
        value.constant is not None and not value.constant.any() for value in op.operands[3:]
    )
    scales = [
        matrix.Scales(_whole_wave(machine, given), selector=op.attributes[selector])
        for given, selector in zip(registers[3:], ("scalesIdxA", "scalesIdxB"), strict=True)
    ]
    form = _amdgpu_form(machine, op, scaled=True)
    return _execute(machine, op, form, *registers[:3], scales=() if unscaled else scales)


@handles("amdgpu.scaled_wmma")
def _scaled_wmma(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    registers = _registers(op, operands)
    scales = []
    for given, value, side in zip(registers[3:], op.operands[3:], "ab", strict=True):
        if given.shape[2] == 1:
            machine.require(
                given == given[..., :1],
                "a wave-uniform scale may be held in an SGPR, of which only the low byte counts",
            )
        half = op.attributes[f"{side}_first_scale_lane"] // 16
        scales.append(matrix.Scales(_whole_wave(machine, given), value.type.scalar, half))
    form = _amdgpu_form(machine, op, scaled=True)
    return _execute(machine, op, form, *registers[:3], scales=scales)


def _by_mnemonic(
    machine: Machine, op: Op, registers: list[np.ndarray], flags: dict[str, object]
) -> np.ndarray:
    if not (parts := _MNEMONIC.search(op.name)) or "bf16f32" in op.name:
        raise SimulationError("the simulator does not know this instruction")
    types = [machine.target.scalar(name) for name in (parts[4], parts[5] or parts[4])]
    signs = [bool(flags.get(name)) for name in ("signA", "signB")]
    if any(signs) and not scalars.is_integer(types[0]):
        raise SimulationError("negated operands are not modelled")
    shape = map(int, parts.groups()[:3])
    kind = {"sparse": True, "clamp": bool(flags.get("clamp"))}
    form = _form(machine, op, *shape, *map(_with_sign, types, signs), **kind)
    return _execute(machine, op, form, *registers)


@handles("rocdl.swmmac.*")
def _rocdl(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    return _by_mnemonic(machine, op, _registers(op, operands), op.attributes)


@handles("llvm.amdgcn.swmmac.*.16x16x128.*")
def _intrinsic(machine: Machine, op: Op, *operands: np.ndarray) -> np.ndarray:
    """LLVM's intrinsic is the only way to pass all 64 bits of the index."""
    if op.name.endswith("iu8"):
        names = ["signA", "a", "signB", "b", "c", "index", "reuseA", "reuseB", "clamp"]
    else:
        names = ["a", "b", "c", "index", "reuseA", "reuseB"]
    named = dict(zip(names, _registers(op, operands), strict=True))
    registers = [named.pop(name) for name in ("a", "b", "c", "index")]
    return _by_mnemonic(machine, op, registers, {name: flag.item() for name, flag in named.items()})
