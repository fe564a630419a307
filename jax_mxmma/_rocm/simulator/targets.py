"""What the simulator knows of each chip. None of it is shared with the generator."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

Family = Literal["cdna", "rdna4", "gfx1250"]


@dataclasses.dataclass(frozen=True)
class Banking:
    """LDS serves a wave in phases, and only lanes of one phase can conflict."""

    banks: int
    # A phase is a lane XORed with every combination of these. None: as many consecutive lanes
    # as fill the banks.
    partners: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Target:
    family: Family
    wave_sizes: tuple[int, ...]
    lds_bytes: int
    banking: Banking
    # The bits of a descriptor's last word that decide how a raw buffer acts, and their value.
    raw_buffer_flags: tuple[int, int]
    num_records_bits: int = 32
    # Reads of these many bytes a lane have their own banking.
    read_banking: Mapping[int, Banking] = dataclasses.field(default_factory=dict)
    direct_load_bytes: tuple[int, ...] = ()
    loads_tensors: bool = False
    is_first_silicon: bool = False  # Of gfx1250, which lacks some instructions.
    fnuz: bool = False
    # Matches the conversions from float32 to narrow floats that it has.
    narrowing: str = r"pk\."

    def scalar(self, name: str) -> str:
        """The MLIR type that a part of a mnemonic means on this chip."""
        return {
            "fp8": "f8E4M3FNUZ" if self.fnuz else "f8E4M3FN",
            "bf8": "f8E5M2FNUZ" if self.fnuz else "f8E5M2",
            "fp6": "f6E2M3FN",
            "bf6": "f6E3M2FN",
            "fp4": "f4E2M1FN",
            "iu8": "i8",
            "iu4": "i4",
        }.get(name, name)


_EIGHT_LANES = Banking(32, (1, 2, 20))  # Lanes 0-3 and 20-23, and so on.
_SIXTEEN_LANES = Banking(64, (1, 2, 12, 20))  # Lanes 0-3, 12-15 and 20-27, and so on.
_TYPE_AND_ADD_TID = 3 << 30 | 1 << 23
# A data format of 32 bits, and no reserved bit.
_CDNA_FLAGS = (_TYPE_AND_ADD_TID | 0x37 << 24 | 15 << 15, 4 << 15)
# The range check on bytes, no compression, and a format: without one, a buffer counts as unbound.
_RDNA4_FLAGS = (_TYPE_AND_ADD_TID | 3 << 28 | 7 << 25 | 63 << 12, 3 << 28 | 39 << 12)
_RDNA4 = Target("rdna4", (32, 64), 64 << 10, Banking(32), _RDNA4_FLAGS)
# LLVM puts the lowest four bits of the flags at the top of the descriptor.
_GFX1250 = Target(
    "gfx1250",
    (32,),
    320 << 10,
    Banking(64),
    (15, 0),
    num_records_bits=45,
    loads_tensors=True,
    narrowing=r"(pk|scalef32\.pk(8|16))\.",
)

# docs/internals/amd-verification.md gives the source of each banking.
TARGETS = {
    "gfx942": Target(
        "cdna",
        (64,),
        64 << 10,
        Banking(32),
        _CDNA_FLAGS,
        read_banking={16: _EIGHT_LANES},
        direct_load_bytes=(4,),
        fnuz=True,
    ),
    "gfx950": Target(
        "cdna",
        (64,),
        160 << 10,
        Banking(32),
        _CDNA_FLAGS,
        read_banking={8: Banking(64), 16: _SIXTEEN_LANES},
        direct_load_bytes=(4, 12, 16),
        narrowing=r"(scalef32\.)?(pk|2xpk16)\.",
    ),
    "gfx1200": _RDNA4,
    "gfx1201": _RDNA4,
    "gfx1250": _GFX1250,
    "gfx1250-strict": dataclasses.replace(_GFX1250, is_first_silicon=True),
}
