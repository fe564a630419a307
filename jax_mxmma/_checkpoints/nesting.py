"""Parsing JSON of a bounded depth. Python's parser recurses, and can overflow the stack."""

import itertools
import json
import re
from typing import Any

DEEPEST = 64

_STEPS = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_OTHER_BYTES = bytes(set(range(256)) - {*_STEPS, ord('"')})


def check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise ValueError(f"it is nested too deeply; expected at most {DEEPEST} levels")


def parse_json(text: str | bytes) -> Any:
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text))
    # Brackets count only outside strings, whose ends are the quotes that are not escaped.
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _OTHER_BYTES).replace(b'""', b"")
    depths = itertools.accumulate(map(_STEPS.__getitem__, re.sub(rb'"[^"]*"?', b"", marks)))
    check_depth(next(filter(DEEPEST.__lt__, depths), 0))
    return json.loads(text)
