"""What a user may override in an AMD kernel."""

import dataclasses
import re
from typing import Any

from jax_mxmma._core.messages import either
from jax_mxmma._rocm.hardware.instructions import INSTRUCTIONS

_MNEMONICS = {row.mnemonic for rows in INSTRUCTIONS.values() for row in rows}
_POWERS_OF_TWO = {
    "tile_k": (32, 1024), "waves_m": (1, 16), "waves_n": (1, 16), "wave_size": (32, 64),
    "fold": (1, 4), "columns": (4, 128),
}  # fmt: skip
_TILES = range(16, 513, 16)
_COUNTS = {"stages": (1, 4), "split_k": (1, 1024), "waves_k": (1, 16)}
# The operands that each value of `expand` stands for.
EXPANDED = {"neither": "", "a": "a", "b": "b", "both": "ab"}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class KernelConfig:
    """How an AMD GPU kernel is built. A field left at `None` is chosen for the problem.

    Attributes:
      instruction: The matrix instruction's mnemonic, such as `v_mfma_scale_f32_32x32x64_f8f6f4`.
        It also sets the accumulator's type.
      wave_size: 32 or 64 lanes, where the chip has both.
      tile_m, tile_n: The part of the result that one workgroup computes. Multiples of 16.
      tile_k: How much of K it stages in LDS at a time. A power of two.
      waves_m, waves_n: How its waves divide that part. Powers of two.
      stages: How many tiles it holds, from 1 to 4. They are in LDS, except that with 3 or 4 a chip
        with no loads straight to LDS keeps all but one in registers.
      split_k: How many workgroups share each sum, at most one for each tile along K. Their
        partial sums are added in a fixed order.
      clamp: Whether integer sums saturate instead of wrapping, after each instruction.
      reuse: Whether gfx1250's sparse instructions carry operand reuse hints.
      expand: Which operands a launch of its own expands to bfloat16: "a", "b", "both" or
        "neither". The other fields then describe the product that follows. If any of them is
        given and this is not, it is "neither".
      few_rows: Whether it is the kernel for few rows, whose operands go straight to registers.
        If any field but `fold` or `columns` is given and this is not, it is False. That kernel
        heeds those two, `instruction`, `wave_size`, `waves_k` and `stages`.
      fold: How many rows of a matrix instruction hold slices of one row of an operand: 1, 2 or 4.
      columns: How many columns of the result one of its workgroups computes. A power of two.
      waves_k: How many waves of a workgroup share each sum.
    """

    instruction: str | None = None
    wave_size: int | None = None
    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    waves_m: int | None = None
    waves_n: int | None = None
    stages: int | None = None
    split_k: int | None = None
    clamp: bool | None = None
    reuse: bool | None = None
    expand: str | None = None
    few_rows: bool | None = None
    fold: int | None = None
    columns: int | None = None
    waves_k: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            if name == "instruction":
                is_valid = isinstance(value, str) and value in _MNEMONICS
                expected = "a matrix instruction, such as 'v_mfma_scale_f32_32x32x64_f8f6f4'"
            elif name == "expand":
                is_valid = isinstance(value, str) and value in EXPANDED
                expected = either([repr(each) for each in EXPANDED])
            elif name in ("tile_m", "tile_n"):
                is_valid = type(value) is int and value in _TILES
                expected = f"an int that is a multiple of {_TILES.step}, up to {_TILES[-1]}"
            elif limits := (_POWERS_OF_TWO | _COUNTS).get(name):
                is_valid = type(value) is int and limits[0] <= value <= limits[1]
                is_valid = is_valid and (name in _COUNTS or value.bit_count() == 1)
                kind = "an int" if name in _COUNTS else "an int that is a power of two"
                expected = f"{kind} from {limits[0]} to {limits[1]}"
            else:
                is_valid, expected = isinstance(value, bool), "True or False"
            if not is_valid:
                raise ValueError(f"KernelConfig's {name} is {value!r}; expected {expected}")
        if self.few_rows is False and (self.fold or self.columns):
            raise ValueError("KernelConfig's few_rows is False; expected no fold and no columns")

    @property
    def has_few_rows(self) -> bool:
        return bool(self.few_rows or self.fold or self.columns)

    @classmethod
    def parse(cls, text: str) -> "KernelConfig":
        """The inverse of `str`: reads `"tile_m=128,tile_n=64,clamp=True"`."""
        names = [field.name for field in dataclasses.fields(cls)]
        fields: dict[str, Any] = {}
        for item in filter(str.strip, text.split(",")):
            name, _, value = (part.strip() for part in item.partition("="))
            if name not in names or name in fields or not value:
                raise ValueError(
                    f"cannot read {item.strip()!r} in a kernel configuration; expected name=value, "
                    f"at most once for each of {', '.join(names)}"
                )
            is_number = re.fullmatch(r"-?[0-9]{1,9}", value)
            flags = {"true": True, "false": False}
            fields[name] = int(value) if is_number else flags.get(value.lower(), value)
        return cls(**fields)

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self._given().items())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._given().items())
        return f"KernelConfig({fields})"

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}
