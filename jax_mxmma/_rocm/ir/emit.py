"""A thin layer over MLIR's builders: values with operators, and loops as functions.

Python ints stand for constants and fold as usual. Integer arithmetic is unsigned. A Python float
is rounded to the type of the value that it meets.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from jax_mxmma._rocm.ir.mlir import ir

GLOBAL, SHARED, BUFFER = "!llvm.ptr<1>", "!llvm.ptr<3>", "!llvm.ptr<8>"
_DYNAMIC = -(1 << 31)  # How getelementptr marks an index that is an operand.
# So that the loop that runs is the one that was scheduled, whatever its count.
_NO_UNROLLING = {"loop_annotation": "#llvm.loop_annotation<unroll = <disable = true>>"}

# The pure operations that are visible from the insertion point, so that none is built twice.
_built: contextvars.ContextVar[dict[Hashable, "Value"]] = contextvars.ContextVar("built")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    handle: ir.Value
    type: str

    @property
    def scalar(self) -> str:
        return self.type.partition("x")[2][:-1] or self.type

    @property
    def length(self) -> int:
        return int(self.type.partition("x")[0].removeprefix("vector<")) if "x" in self.type else 1

    def _arith(self, name: str, other: "Int | float", neutral: int | None = None) -> "Value":
        if other == neutral:
            return self
        if "f" in self.scalar:
            name = name.removesuffix("i") + "f"
        return pure(f"arith.{name}", self.type, self, constant(other, self.type))

    def __add__(self, other: "Int") -> "Value":
        return self._arith("addi", other, 0)

    def __sub__(self, other: "Int") -> "Value":
        return self._arith("subi", other, 0)

    def __mul__(self, other: "Int | float") -> "Value":
        return self._arith("muli", other, 1)

    def __floordiv__(self, other: "Int") -> "Value":
        return self._arith("divui", other, 1)

    def __mod__(self, other: "Int") -> "Value":
        return self._arith("remui", other)

    def __and__(self, other: "Int") -> "Value":
        return self._arith("andi", other)

    def __or__(self, other: "Int") -> "Value":
        return self._arith("ori", other, 0)

    def __xor__(self, other: "Int") -> "Value":
        return self._arith("xori", other, 0)

    def __lshift__(self, other: "Int") -> "Value":
        return self._arith("shli", other, 0)

    def __rshift__(self, other: "Int") -> "Value":
        return self._arith("shrui", other, 0)

    __radd__, __rmul__, __ror__, __rxor__ = __add__, __mul__, __or__, __xor__

    def __rsub__(self, other: int) -> "Value":
        return constant(other, self.type) - self

    def __rrshift__(self, other: int) -> "Value":
        return constant(other, self.type) >> self


Int = Value | int


def vector(length: int, scalar: str) -> str:
    return f"vector<{length}x{scalar}>"


def op(name: str, result: str | None, *operands: Value, **attributes: str | int) -> Any:
    """Builds one operation. An attribute is MLIR text, or an int for an `i32`."""
    built = _create(name, [result] if result else [], operands, attributes)
    return Value(built.result, result) if result else None


def pure(name: str, result: str, *operands: Value, **attributes: str | int) -> Value:
    key = (name, result, operands, *attributes.items())
    built = _built.get()
    if (value := built.get(key)) is None:
        value = built[key] = op(name, result, *operands, **attributes)
    return value


def intrinsic(name: str, result: str, *operands: Value) -> Value:
    return pure(
        "llvm.call_intrinsic", result, *operands, intrin=f'"{name}"',
        operandSegmentSizes=f"array<i32: {len(operands)}, 0>", op_bundle_sizes="array<i32>",
    )  # fmt: skip


def constant(number: Int | float, type: str = "i32") -> Value:
    if isinstance(number, Value):
        return number
    text = f"{number:.17e}" if "f" in type else str(number)
    text = f"dense<{text}>" if type.startswith("vector") else text
    return pure("arith.constant", type, value=f"{text} : {type}")


def literal(numbers: Sequence[float], scalar: str) -> Value:
    """A constant vector."""
    type = vector(len(numbers), scalar)
    return pure("arith.constant", type, value=f"dense<{list(numbers)}> : {type}")


def _compare(predicate: int, left: Int, right: Int) -> Value:
    model = left if isinstance(left, Value) else constant(right)
    result = model.type.replace(model.scalar, "i1")
    operands = constant(left, model.type), constant(right, model.type)
    return pure("arith.cmpi", result, *operands, predicate=f"{predicate} : i64")


equal, less = functools.partial(_compare, 0), functools.partial(_compare, 6)


def select(condition: Value, if_true: Int, if_false: Int) -> Value:
    type = (if_true if isinstance(if_true, Value) else constant(if_false)).type
    return pure("arith.select", type, condition, constant(if_true, type), constant(if_false, type))


def minimum(left: Int, right: Int) -> Int:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return pure("arith.minui", "i32", constant(left), constant(right))


def convert(name: str, value: Value, scalar: str) -> Value:
    """Applies one of arith's casts to each element."""
    if value.scalar == scalar:
        return value
    return pure(f"arith.{name}", value.type.replace(value.scalar, scalar), value)


def widen(number: Int) -> Int:
    return number if isinstance(number, int) else convert("extui", number, "i64")


def bitcast(value: Value, type: str) -> Value:
    if value.type == type:
        return value
    source = value if value.type.startswith("vector") else from_elements([value])
    if type.startswith("vector"):
        return source if source.type == type else pure("vector.bitcast", type, source)
    return elements(bitcast(source, vector(1, type)))[0]


def elements(value: Value) -> list[Value]:
    if not value.type.startswith("vector"):
        return [value]
    return [element(value, index) for index in range(value.length)]


def element(value: Value, index: int) -> Value:
    return pure("vector.extract", value.scalar, value, static_position=f"array<i64: {index}>")


def from_elements(items: Sequence[Value]) -> Value:
    return pure("vector.from_elements", vector(len(items), items[0].type), *items)


def broadcast(value: Value, length: int) -> Value:
    return pure("vector.broadcast", vector(length, value.type), value)


def shuffle(first: Value, second: Value, positions: Sequence[int]) -> Value:
    mask = f"array<i64: {', '.join(map(str, positions))}>"
    return pure("vector.shuffle", vector(len(positions), first.scalar), first, second, mask=mask)


def part(value: Value, index: int, parts: int) -> Value:
    """One of the equal parts of a vector."""
    length = value.length // parts
    positions = range(index * length, (index + 1) * length)
    return value if parts == 1 else shuffle(value, value, positions)


def concatenate(values: Sequence[Value]) -> Value:
    """Joins vectors and scalars of one element type into a vector."""
    vectors = [each if each.type.startswith("vector") else from_elements([each]) for each in values]
    return functools.reduce(lambda x, y: shuffle(x, y, range(x.length + y.length)), vectors)


def offset(pointer: Value, byte: Int) -> Value:
    if byte == 0:
        return pointer
    indices = f"array<i32: {_DYNAMIC}>"
    index = constant(byte, "i32" if pointer.type == SHARED else "i64")
    return pure(
        "llvm.getelementptr", pointer.type, pointer, index,
        elem_type="i8", rawConstantIndices=indices,
    )  # fmt: skip


def shared(address: Int) -> Value:
    return offset(pure("llvm.mlir.addressof", SHARED, global_name="@lds"), address)


def bytes_type(size: int) -> str:
    """The type in which `size` bytes move between memory and registers."""
    return f"i{8 * size}" if size <= 4 else vector(size // 4, "i32")


def uniform(value: Value) -> Value:
    """Moves a value that all lanes of a wave share to a scalar register."""
    return op("rocdl.readfirstlane", value.type, value)


def count_lanes(condition: Value, wave_size: int) -> Value:
    votes = op("rocdl.ballot", f"i{wave_size}", condition)
    return convert("trunci", pure("llvm.intr.ctpop", votes.type, votes), "i32")


def opaque(value: Value) -> Value:
    """The same words, with their origin hidden from LLVM."""
    word = value if value.scalar == "i32" else bitcast(value, "i32")
    hidden = pure("llvm.inline_asm", word.type, word, asm_string='""', constraints='"=v,0"')
    return bitcast(hidden, value.type)


def fenced(words: Value) -> Value:
    """Hides words as `opaque` does, with no wait for a load. LLVM must not see them as uniform."""
    if words.type != "i32":
        return from_elements([fenced(word) for word in elements(words)])
    return bitcast(intrinsic("llvm.arithmetic.fence", "f32", bitcast(words, "f32")), "i32")


def whole(value: Int) -> Int:
    """The same scalar word, which LLVM cannot take apart and finish in the vector ALU."""
    if isinstance(value, int):
        return value
    return pure("llvm.inline_asm", "i32", value, asm_string='""', constraints='"=s,0"')


def pinned(value: Int) -> Value:
    """The same scalar word, but LLVM can compute nothing from it ahead of this point."""
    asm = {"asm_string": '""', "constraints": '"=s,0"', "has_side_effects": "unit"}
    return op("llvm.inline_asm", "i32", constant(value), **asm)


def branch(
    condition: Value, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
) -> None:
    choice = _create("scf.if", [], [condition], {}, regions=2)
    for region, body in zip(choice.regions, (then, otherwise), strict=True):
        with _block(region, []):
            body()
            op("scf.yield", None)


def repeat(
    count: Int, body: Callable[[Value, list[Value]], list[Value]], state: list[Value]
) -> list[Value]:
    """`for index in range(count): state = body(index, state)`."""
    if count == 0:
        return state
    types = [value.type for value in state]
    # LLVM would dissolve a loop of one trip, and then find no room for large accumulators.
    bounds = constant(0), pinned(count) if count == 1 else constant(count), constant(1)
    loop = _create("scf.for", types, [*bounds, *state], _NO_UNROLLING, regions=1)
    with _block(loop.regions[0], ["i32", *types]) as (index, *carried):
        op("scf.yield", None, *body(index, carried))
    return list(map(Value, loop.results, types))


def kernel_module(
    name: str,
    arguments: Sequence[str],
    threads: int,
    lds_bytes: int,
    accumulation_registers: int,
    body: Callable[[dict[str, Value]], None],
    simd_waves: int = 1,
) -> str:
    """The verified text of a `gpu.module`, with one kernel that takes pointers.

    It leaves registers for `simd_waves` on a SIMD.
    """
    signature = ", ".join(f"%arg{index}: {GLOBAL}" for index in range(len(arguments)))
    # The first turns off LLVM's SLP vectoriser, which drags products across scheduling barriers.
    # Without the rest, a kernel with swmmac asks for hidden arguments, and HIP makes it a heap.
    hidden = ("implicitarg-ptr", "dispatch-ptr", "queue-ptr", "dispatch-id")
    passthrough = ", ".join(['"noimplicitfloat"', *(f'"amdgpu-no-{each}"' for each in hidden)])
    if accumulation_registers:
        passthrough += f', ["amdgpu-agpr-alloc", "{accumulation_registers}"]'
    if simd_waves > 1:
        passthrough += f', ["amdgpu-waves-per-eu", "{simd_waves}"]'
    attributes = (
        f"known_block_size = array<i32: {threads}, 1, 1>, llvm.passthrough = [{passthrough}]"
    )
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(f"""gpu.module @kernels {{
          llvm.mlir.global internal @lds() {{addr_space = 3 : i32, alignment = 1024 : i64}}
              : !llvm.array<{lds_bytes} x i8>
          gpu.func @{name}({signature}) kernel attributes {{{attributes}}} {{ gpu.return }}
        }}""")
        *_, function = module.body.operations[0].regions[0].blocks[0].operations
        entry = function.regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(entry), _scope({}):
            pointers = [Value(argument, GLOBAL) for argument in entry.arguments]
            body(dict(zip(arguments, pointers, strict=True)))
        module.operation.verify()
        return str(module.body.operations[0])


def _create(
    name: str,
    results: Sequence[str],
    operands: Sequence[Value],
    attributes: Mapping[str, str | int],
    regions: int = 0,
) -> ir.Operation:
    texts = {key: f"{x} : i32" if isinstance(x, int) else x for key, x in attributes.items()}
    return ir.Operation.create(
        name,
        results=[ir.Type.parse(type) for type in results],
        operands=[operand.handle for operand in operands],
        attributes={key: ir.Attribute.parse(text) for key, text in texts.items()},
        regions=regions,
    )


@contextlib.contextmanager
def _block(region: ir.Region, types: list[str]) -> Iterator[list[Value]]:
    block = ir.Block.create_at_start(region, [ir.Type.parse(type) for type in types])
    with ir.InsertionPoint(block), _scope(_built.get().copy()):
        yield list(map(Value, block.arguments, types))


@contextlib.contextmanager
def _scope(built: dict[Hashable, Value]) -> Iterator[None]:
    token = _built.set(built)
    try:
        yield
    finally:
        _built.reset(token)
