# SPDX-License-Identifier: MPL-2.0
"""JSON as an instance reads it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

# Python keeps a byte that is not UTF-8 as a lone surrogate, which JSON forbids. A jobspec keeps it in private use.
_STRAY_BYTES = {0xDC00 + byte: 0x10FF00 + byte for byte in range(0x80, 0x100)}


def _plain(value: object) -> object:
    if isinstance(value, (os.PathLike, bytes)):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain)


def encode(value: Any) -> bytes:
    """Write compact UTF-8. Paths and bytes become strings."""
    text = _ENCODER.encode(value)
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.translate(_STRAY_BYTES).encode()
