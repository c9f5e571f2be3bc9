# SPDX-License-Identifier: MPL-2.0
"""Durations in the form that commands take (RFC 23)."""

from __future__ import annotations

import functools
import math

from flux import _native


@functools.lru_cache(maxsize=256)
def parse_fsd(text: str) -> float:
    """Give the seconds of a duration such as `90`, `1.5h` or `inf`."""
    seconds = _native.call("parse-duration", text)
    return math.inf if seconds is None else float(seconds)
