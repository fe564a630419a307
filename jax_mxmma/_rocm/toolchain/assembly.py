"""Reads what a kernel uses, and what its main loop does, from LLVM's assembly text."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator

import numpy as np

_LABEL = re.compile(r"\.LBB\w+(?=:)")
_INSTRUCTION = re.compile(r"\s+([a-z][^;]*)")
_LOAD_WAIT = re.compile(r"(vmcnt\(|s_wait_(load|tensor)cnt(?P<is_combined>_dscnt)? )(?P<count>\w+)")
_BRANCHES = ("s_branch", "s_cbranch")
_NO_FALL_THROUGH = ("s_branch", "s_endpgm")

# The first pattern that matches the start of an instruction gives its kind.
KINDS = {
    "matrix": r"v_(mfma|smfmac|wmma|swmmac)_",
    "accumulator move": r"v_accvgpr_",
    "vector ALU": r"v_",
    "scratch": r"scratch_",
    "load to LDS": r"(buffer|global)_load\w*(_lds|.* lds\b)|tensor_load_to_lds",
    "load": r"(buffer|global|flat)_load",
    "store": r"(buffer|global|flat)_(store|atomic)",
    "LDS read": r"ds_(read|load)",
    "LDS write": r"ds_(write|store)",
    "barrier": r"s_barrier",
    "wait": r"s_wait",
    "no-op": r"s_(nop|delay_alu)",
    "scalar": r"s_",
    "other": r"",
}


@dataclasses.dataclass(frozen=True)
class Resources:
    vector_registers: int  # For each lane, accumulation registers included.
    accumulation_registers: int
    scalar_registers: int
    spills: int  # Registers, vector and scalar.
    scratch_bytes: int  # For each lane.
    lds_bytes: int


@dataclasses.dataclass(frozen=True)
class Line:
    text: str

    @property
    def mnemonic(self) -> str:
        return self.text.split()[0]

    @functools.cached_property
    def kind(self) -> str:
        return next(kind for kind, pattern in KINDS.items() if re.match(pattern, self.text))


def resources(assembly: str) -> Resources:
    fields = {name: int(n) for name, n in re.findall(r"^[ -]+\.(\w+): +(\d+)$", assembly, re.M)}
    return Resources(
        vector_registers=fields["vgpr_count"],
        accumulation_registers=fields.get("agpr_count", 0),
        scalar_registers=fields["sgpr_count"],
        spills=fields["vgpr_spill_count"] + fields["sgpr_spill_count"],
        scratch_bytes=fields["private_segment_fixed_size"],
        lds_bytes=fields["group_segment_fixed_size"],
    )


def instructions(assembly: str) -> list[Line]:
    return [instruction for block in _blocks(assembly)[0] for instruction in block]


def main_loop(assembly: str) -> list[Line]:
    """The innermost loop with most matrix instructions, or nothing if no loop has any.

    Loops for extreme scales give way, as they have more vector work for each product. Every block
    on a path round the loop counts, even if a branch may skip it.
    """
    blocks, graph = _blocks(assembly)

    def merit(body: list[Line]) -> tuple[float, int]:
        counts = mix(body)
        return counts["matrix"] / (counts["matrix"] + counts["vector ALU"] or 1), counts["matrix"]

    def search(region: set[int]) -> list[Line]:
        bodies: list[list[Line]] = [[]]
        for loop in _loops(region, graph):
            entry = min(to for start in graph.keys() - loop for to in graph[start] & loop)
            whole = [instruction for index in sorted(loop) for instruction in blocks[index]]
            bodies.append(search(loop - {entry}) or whole)
        return max(bodies, key=merit)

    return search(set(graph))


def outside_loops(assembly: str) -> list[Line]:
    blocks, graph = _blocks(assembly)
    straight = set(graph).difference(*_loops(set(graph), graph))
    return [instruction for index in sorted(straight) for instruction in blocks[index]]


def mix(body: list[Line]) -> collections.Counter[str]:
    """The number of instructions of each of `KINDS`."""
    return collections.Counter(instruction.kind for instruction in body)


def least_overlap(loop: list[Line]) -> int:
    """The fewest matrix instructions between a load from global memory and the wait for it."""
    run = loop * 3
    products = np.cumsum([instruction.kind == "matrix" for instruction in run])
    between = (products[wait] - products[load] for load, wait in _loads_and_waits(run))
    return int(min(between, default=products[-1]))


def round_trips(loop: list[Line]) -> float:
    """How many latencies of memory a trip would last, if nothing else took any time."""
    trips = 24
    times = np.zeros(trips * len(loop))  # When each instruction is done.
    for load, wait in _loads_and_waits(loop * trips):
        times[wait:] = max(times[wait], times[load] + 1)
    halfway = trips // 2 * len(loop) - 1
    return float(times[-1] - times[halfway]) / (trips // 2)


def lds_widths(body: list[Line]) -> list[int]:
    """The bytes that a lane moves in each read or write of LDS."""
    accesses = (x.mnemonic for x in body if x.kind.startswith("LDS"))
    sizes = [re.findall(r"(2(?:st64|addr\w*?)?)?_[biu](\d+)", name)[0] for name in accesses]
    return [int(bits) // 8 for is_pair, bits in sizes for _ in range(1 + bool(is_pair))]


def _loads_and_waits(run: list[Line]) -> Iterator[tuple[int, int]]:
    """The positions of each load from global memory and of the wait for it, in order of waits."""
    queues: dict[bool, list[int]] = {False: [], True: []}  # Tensors have a counter of their own.
    for position, instruction in enumerate(run):
        in_flight = queues["tensor" in instruction.mnemonic]
        if instruction.kind.startswith("load"):
            in_flight.append(position)
        elif wait := _LOAD_WAIT.search(instruction.text):
            allowed = int(wait["count"], 0) >> (8 if wait["is_combined"] else 0)
            while len(in_flight) > allowed:
                yield in_flight.pop(0), position


def _blocks(assembly: str) -> tuple[list[list[Line]], dict[int, set[int]]]:
    """The basic blocks, and the numbers of the blocks that may follow each."""
    blocks: list[list[Line]] = [[]]
    labels = {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        if label := _LABEL.match(line):
            labels[label[0]] = len(blocks)
            blocks.append([])
        elif text := _INSTRUCTION.match(line):
            blocks[-1].append(Line(text[1].strip()))
            if text[1].startswith(_BRANCHES + _NO_FALL_THROUGH):
                blocks.append([])
    return blocks, {index: _successors(index, blocks, labels) for index in range(len(blocks))}


def _successors(index: int, blocks: list[list[Line]], labels: dict[str, int]) -> set[int]:
    last = blocks[index][-1].text if blocks[index] else ""
    falls_through = set() if last.startswith(_NO_FALL_THROUGH) else {index + 1}
    return falls_through | ({labels[last.split()[-1]]} if last.startswith(_BRANCHES) else set())


def _loops(region: set[int], graph: dict[int, set[int]]) -> list[set[int]]:
    """The outermost loops that lie within `region`."""
    reach = {}
    for start in region:
        found: set[int] = set()
        pending = [start]
        while pending:
            new = (graph[pending.pop()] & region) - found
            found |= new
            pending += new
        reach[start] = found
    loops = {start: {x for x in reach[start] if start in reach[x]} for start in sorted(region)}
    return [loop for start, loop in loops.items() if loop and start == min(loop)]
