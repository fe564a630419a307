"""Finds instructions that follow each other more closely than the ISA guides allow.

The hardware does not notice, and neither do the simulator or AMD's emulator. LLVM should leave the
gaps. `docs/internals/amd-verification.md` gives the source of each rule.
"""

import functools
import re

_REGISTER = re.compile(r"\b([vas])(?:(\d+)\b|\[(\d+):(\d+)\])|\b(vcc|m0)(?:_lo|_hi)?\b")
# On gfx1250 a comment gives the whole number of a register in a further bank.
_BANKED = re.compile(r"v[\d\[\]:.lh]+ /\*(\S+?)\*/")
_NO_RESULT = re.compile(r"\w+_store|ds_write|tensor_|s_(cmp|bitcmp|cbranch)|.* lds$")
_TWO_RESULTS = re.compile(r"v_(\w+_co_|div_scale|mad_[ui]64)")
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_LONGEST_GAP = 20


@functools.cache
def _registers(operand):
    found = set()
    for file, only, first, last, name in _REGISTER.findall(operand):
        numbers = [0] if name else range(int(only or first), int(only or last) + 1)
        found |= {(file or name, number) for number in numbers}
    return frozenset(found)


def _scalar(registers):
    return {x for x in registers if x[0] not in "va"}


class Instruction:
    def __init__(self, text):
        self.text, self.name = text, text.split()[0]
        self.is_matrix = bool(re.match(r"v_(mfma|smfmac|wmma|swmmac)_", text))
        self.is_vector = text.startswith("v_") and not self.is_matrix
        self.is_memory = text.startswith(("buffer_", "global_", "scratch_", "ds_"))
        results = 0 if _NO_RESULT.match(text) else 1 + bool(_TWO_RESULTS.match(text))
        self.writes = self.reads = frozenset()
        for half in _BANKED.sub(r"\1", text).split("::"):
            self.operands = [_registers(x) for x in half.split(",")]
            self.writes = self.writes.union(*self.operands[:results])
            self.reads = self.reads.union(*self.operands[results:])
        self.uses = self.reads | self.writes

    @property
    def is_sparse(self):
        return self.name.startswith(("v_smfmac", "v_swmmac"))

    @property
    def addend(self):
        return self.operands[0 if self.is_sparse else 3]

    @property
    def factors(self):
        """With their scales or positions."""
        return frozenset().union(*self.operands[1:3], *self.operands[3 if self.is_sparse else 4 :])

    @property
    def writes_a_part(self):
        selects = r"v_cvt_\w*pk_(fp[48]|bf8)_f32 |.* dst_sel:(BYTE|WORD)|v_(?!pk).* op_sel:\[.*,1\]"
        return bool(re.match(selects, self.text))


def _has_fp8(x):
    """Of an instruction that takes several formats."""
    return "f8f6f4" in x.name and len(re.findall(r"(cbsz|blgp):[234]|_FMT_..[46]", x.text)) < 2


def _cdna(first, second, *, is_gfx950):
    """Each gap that applies, in instructions of any kind."""
    result_is_read = first.writes & second.reads
    if first.is_matrix:
        passes, is_float32 = 4 + 4 * ("32x32" in first.name), first.name.endswith("_f32")
        passes *= 1 + (is_float32 or _has_fp8(first))
        latency = passes + (2 if is_float32 else 3 + is_gfx950)
        if second.is_matrix:
            yield latency if first.writes & second.factors else 0
            is_overlap = first.writes & second.addend and first.writes != second.addend
            yield latency - 2 if is_overlap else 0
        elif second.is_vector:
            yield latency if first.writes & second.uses else 0
            yield passes - 1 if first.addend & second.writes and not is_float32 else 0
        elif second.is_memory and result_is_read:
            yield latency
    elif first.is_vector:
        if scalars := _scalar(result_is_read):
            is_carry = "_co_" in second.name and scalars <= second.operands[-1]
            yield 5 if second.is_memory else 2 * (second.is_vector and not is_carry)
        yield 4 if ("vcc", 0) in first.writes and "div_fmas" in second.name else 0
        yield 2 if second.is_matrix and first.writes & (second.factors | second.addend) else 0
        if second.is_vector and result_is_read:
            yield "lane" in second.name and second.name.startswith("v_read")
            yield bool(_TRANSCENDENTAL.match(first.name) and not _TRANSCENDENTAL.match(second.name))
        if second.is_vector and first.writes_a_part:
            yield bool(result_is_read or (second.writes_a_part and first.writes & second.writes))
    elif re.match(r"buffer_store_dwordx[34] .*\], 0 ", first.text):  # It has no scalar offset.
        yield 2 if second.name.startswith("v_") and first.operands[0] & second.writes else 0
    elif ("m0", 0) in first.writes:
        yield second.text.endswith(" lds")


def _rdna4(first, second):
    """In vector and matrix instructions."""
    yield bool(first.is_matrix and second.is_matrix and first.writes & second.factors)


def _gfx1250(first, second, *, is_first_silicon):
    """In vector and matrix instructions."""
    if first.is_matrix and not first.name.endswith("_f32"):
        is_slow = "iu8" in first.name or (is_first_silicon and _has_fp8(first))
        gap = (2 if first.is_sparse else 4) * (1 + is_slow)
        if re.search(r"16x16x64_[fb][pf]8|(_FMT_FP4.*){2}", first.text) and not is_first_silicon:
            gap = 1
        if second.is_matrix:
            yield gap + 1 if first.writes & second.factors else 0
        elif second.is_vector:
            inputs = frozenset().union(*first.operands[1:4])
            yield gap if first.writes & second.uses or inputs & second.writes else 0
    elif _TRANSCENDENTAL.match(first.name) and second.is_vector:
        is_dependent = first.writes & second.reads or first.reads & second.writes
        yield bool(is_dependent and not _TRANSCENDENTAL.match(second.name))


def _is_illegal_on_gfx1250(x):
    if x.name.startswith("v_cvt_scale_"):
        return x.writes & x.reads or _scalar(x.operands[1])
    scales = frozenset().union(*x.operands[4:]) if x.name.startswith("v_wmma_scale") else ()
    return any(number > 255 for _, number in scales)


def _parse(assembly):
    """The instructions, and the positions that may follow each."""
    code, labels = [], {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        if label := re.match(r"\.LBB\w+(?=:)", line):
            labels[label[0]] = len(code)
        elif text := re.match(r"\s+([a-z][^;]*)", line):
            code.append(Instruction(text[1].strip()))
    following = [
        [at + 1] * (x.name not in ("s_branch", "s_endpgm") and at + 1 < len(code))
        + ([labels[x.text.split()[-1]]] if re.match("s_c?branch", x.name) else [])
        for at, x in enumerate(code)
    ]
    return code, following


def find(assembly, chip):
    """Describes each hazard, on any path through the kernel."""
    code, following = _parse(assembly)
    gaps, found = _rdna4, []
    if is_cdna := chip.startswith("gfx9"):
        gaps = functools.partial(_cdna, is_gfx950=chip == "gfx950")
    elif chip.startswith("gfx1250"):
        gaps = functools.partial(_gfx1250, is_first_silicon=chip.endswith("strict"))
        found = [f"illegal: {x.text}" for x in code if _is_illegal_on_gfx1250(x)]

    def length(x):
        if not is_cdna:
            return x.name.startswith("v_")
        return int(x.text.split()[1]) + 1 if x.name == "s_nop" else 1

    for start, first in enumerate(code):
        pending, seen = [(at, 0, first.writes) for at in following[start]], set()
        while pending:
            at, gap, results = place = pending.pop()
            if place in seen or gap >= (_LONGEST_GAP if first.is_matrix else 5 if is_cdna else 1):
                continue
            seen.add(place)
            second = code[at]
            is_related = first.uses & second.uses or second.text.endswith(" lds")
            if is_cdna and first.is_matrix and second.is_matrix:
                # These finish in order, so one that replaces a result answers for it from then on.
                is_related, results = results & second.reads, results - second.writes
            if is_related and gap < (needed := max(gaps(first, second), default=0)):
                found.append(f"a gap of {gap}, not {needed:d}: {first.text}; {second.text}")
            pending += [(to, gap + length(second), results) for to in following[at]]
    return found
