"""Reads a kernel's MLIR into plain Python values, which threads can share."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from jax_mxmma._rocm.ir.mlir import ir
from jax_mxmma._rocm.simulator import scalars
from jax_mxmma._rocm.simulator.errors import SimulationError


@dataclasses.dataclass(frozen=True)
class Type:
    """A scalar or a pointer, or a vector or an array of `count` scalars."""

    scalar: str
    count: int = 1

    @functools.cached_property
    def bits(self) -> int:
        return scalars.width(self.scalar)

    @functools.cached_property
    def bytes(self) -> int:
        return self.count * self.bits // 8


@dataclasses.dataclass(eq=False, slots=True)
class Variable:
    type: Type
    # The bits of a constant, shaped like any other value.
    constant: np.ndarray | None = None


@dataclasses.dataclass(slots=True)
class Op:
    name: str
    operands: tuple[Variable, ...]
    results: tuple[Variable, ...]
    attributes: dict[str, Any]
    regions: tuple["Block", ...]
    location: str
    # Values that nothing later in the block needs.
    last_uses: tuple[Variable, ...] = ()

    @property
    def type(self) -> Type:
        return self.results[0].type


@dataclasses.dataclass
class Block:
    arguments: tuple[Variable, ...]
    ops: list[Op]
    yields: tuple[Variable, ...]
    # The values of enclosing blocks that it uses.
    captures: set[Variable]


@dataclasses.dataclass
class Program:
    body: Block
    lds_bytes: int


@functools.lru_cache(maxsize=8)
def parse(mlir: str, name: str) -> Program:
    with ir.Context() as context:
        context.enable_multithreading(False)
        try:
            module = ir.Module.parse(mlir)
        except ir.MLIRError as error:
            raise SimulationError(f"kernel {name} is not valid MLIR: {error}") from None
        (gpu_module,) = module.body.operations
        members = {
            member.attributes["sym_name"].value: member.operation
            for member in gpu_module.regions[0].blocks[0].operations
        }
        body = _Parser().block(members.pop(name).regions[0])
        (lds,) = members.values()
        return Program(body, _attribute(lds.attributes["global_type"]).bytes)


def _type(text: str) -> Type:
    repeated = re.fullmatch(r"(?:vector|!llvm.array)<(\d+) ?x ?(\w+)>", text)
    return Type(repeated[2], int(repeated[1])) if repeated else Type(text)


def _attribute(attribute: ir.Attribute) -> Any:
    match attribute:
        case ir.UnitAttr():
            return True
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.StringAttr():
            return attribute.value
        case ir.TypeAttr():
            return _type(str(attribute.value))
        case ir.DenseElementsAttr() if attribute.is_splat:
            return _attribute(attribute.get_splat_value())
        case ir.DenseElementsAttr() | ir.DenseI32ArrayAttr() | ir.DenseI64ArrayAttr():
            return list(attribute)
    return str(attribute)


def _constant(value: Any, type: Type) -> np.ndarray:
    items = value if isinstance(value, list) else [value] * type.count
    if scalars.is_integer(type.scalar):
        codes = np.array([item % (1 << type.bits) for item in items], scalars.container(type.bits))
    else:
        codes = scalars.encode(np.array(items, np.float64), type.scalar)
    return codes.reshape(1, 1, 1, -1)


class _Parser:
    def __init__(self) -> None:
        self._values: dict[ir.Value, Variable] = {}
        # MLIR interns types and attributes, so each is converted once.
        self._type = functools.cache(lambda type: _type(str(type)))
        self._attribute = functools.cache(_attribute)

    def block(self, region: ir.Region) -> Block:
        (block,) = region.blocks
        arguments = self._define(block.arguments)
        *ops, terminator = (self._op(view.operation) for view in block.operations)
        local = {*arguments, *(result for op in ops for result in op.results)}
        needed = set(terminator.operands)
        for op in reversed(ops):
            used = {*op.operands, *op.results}.union(*(inner.captures for inner in op.regions))
            op.last_uses = tuple((used - needed) & local)
            needed |= used
        return Block(arguments, ops, terminator.operands, needed - local)

    def _define(self, values: Iterable[ir.Value]) -> tuple[Variable, ...]:
        defined = {value: Variable(self._type(value.type)) for value in values}
        self._values.update(defined)
        return tuple(defined.values())

    def _op(self, operation: ir.Operation) -> Op:
        attributes = operation.attributes
        named = (attributes[i] for i in range(len(attributes)))
        op = Op(
            operation.name,
            tuple(self._values[operand] for operand in operation.operands),
            self._define(operation.results),
            {item.name: self._attribute(item.attr) for item in named},
            tuple(self.block(region) for region in operation.regions),
            str(operation.location),
        )
        if op.name == "arith.constant":
            op.results[0].constant = _constant(op.attributes["value"], op.type)
        elif op.name.endswith(".bitcast") and (source := op.operands[0]).constant is not None:
            op.results[0].constant = scalars.regroup(
                source.constant, source.type.bits, op.type.bits
            )
        elif op.name == "llvm.call_intrinsic":
            op.name = op.attributes["intrin"]
        return op
