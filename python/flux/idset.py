# SPDX-License-Identifier: MPL-2.0
"""Sets of small numbers, such as `0-3,7` (RFC 22)."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Union

from flux import _native

IDSET_FLAG_BRACKETS = 2
IDSET_FLAG_RANGE = 4
IDSET_INVALID_ID = 0xFFFFFFFE

IDsetLike = Union["IDset", str, int, Iterable[int]]
_Ranges = list[tuple[int, int]]


def _checked(number: int) -> int:
    if not isinstance(number, int):
        raise TypeError(f"an id is an integer, not {number!r}")
    if not 0 <= number < IDSET_INVALID_ID:
        raise ValueError(f"{number} is out of the range of an id")
    return number


def _call(function: str, argument: object) -> _Ranges:
    return [(first, last) for first, last in _native.call(function, argument)]


def _ranges_of(ids: IDsetLike) -> _Ranges:
    """Give inclusive ranges, which may overlap and be in any order."""
    if isinstance(ids, IDset):
        return ids._ranges
    if isinstance(ids, str):
        return _call("parse-idset", ids) if ids else []
    return [(_checked(number), number) for number in ([ids] if isinstance(ids, int) else ids)]


class IDset:
    """A set of ids, from its text, an id, or any iterable of ids."""

    def __init__(self, arg: IDsetLike = "", flags: int = IDSET_FLAG_RANGE) -> None:
        self._flags = flags
        self._ranges: _Ranges = _ranges_of(arg)
        if not isinstance(arg, (IDset, str)):
            self._ranges = _call("idset-union", [self._ranges, []])

    def __str__(self) -> str:
        return self.encode()

    def __repr__(self) -> str:
        return f"IDset({self.encode()!r})"

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self._ranges)

    def __iter__(self) -> Iterator[int]:
        return (number for first, last in self._ranges for number in range(first, last + 1))

    def __contains__(self, number: object) -> bool:
        return isinstance(number, int) and number >= 0 and self.next(number - 1) == number != IDSET_INVALID_ID

    def __getitem__(self, number: int) -> bool:
        return self.test(number)

    def __setitem__(self, number: int, value: bool) -> None:
        (self.set if value else self.clear)(number)

    def __eq__(self, other: object) -> bool:
        return self._ranges == other._ranges if isinstance(other, IDset) else NotImplemented

    def __or__(self, other: IDsetLike) -> IDset:
        return self.union(other)

    __add__ = __or__

    def __sub__(self, other: IDsetLike) -> IDset:
        return self.difference(other)

    def __and__(self, other: IDsetLike) -> IDset:
        return self.intersect(other)

    def __iadd__(self, other: IDsetLike) -> IDset:
        return self.add(other)

    def __isub__(self, other: IDsetLike) -> IDset:
        return self.subtract(other)

    def equal(self, idset: IDset) -> bool:
        """Tell whether two sets have the same ids."""
        return self == idset

    def set_flags(self, flags: int) -> None:
        """Choose how `str` writes the set."""
        self._flags = flags

    def encode(self, flags: int | None = None) -> str:
        """Write the set: with IDSET_FLAG_RANGE as ranges, and with IDSET_FLAG_BRACKETS in brackets."""
        flags = self._flags if flags is None else flags
        text: str = _native.call("format-idset", self._ranges) if flags & IDSET_FLAG_RANGE else ",".join(map(str, self))
        return f"[{text}]" if flags & IDSET_FLAG_BRACKETS and len(self) > 1 else text

    def test(self, number: int) -> bool:
        """Tell whether an id is in the set."""
        return _checked(number) in self

    def count(self) -> int:
        """Give the number of ids."""
        return len(self)

    def expand(self) -> list[int]:
        """Give the ids in order."""
        return list(self)

    def first(self) -> int:
        """Give the lowest id, or IDSET_INVALID_ID."""
        return self.next(-1)

    def last(self) -> int:
        """Give the highest id, or IDSET_INVALID_ID."""
        return self._ranges[-1][1] if self._ranges else IDSET_INVALID_ID

    def next(self, number: int) -> int:
        """Give the lowest id above `number`, or IDSET_INVALID_ID."""
        after = bisect.bisect(self._ranges, (number, math.inf))
        if after and number < self._ranges[after - 1][1]:
            return number + 1
        return self._ranges[after][0] if after < len(self._ranges) else IDSET_INVALID_ID

    def copy(self) -> IDset:
        """Give another set with the same ids."""
        return IDset(self, self._flags)

    def set(self, start: int, end: int | None = None) -> IDset:
        """Add an id, or those from `start` to `end`."""
        return self._apply("idset-union", [_span(start, end)])

    def clear(self, start: int, end: int | None = None) -> IDset:
        """Remove an id, or those from `start` to `end`."""
        return self._apply("idset-difference", [_span(start, end)])

    def add(self, arg: IDsetLike) -> IDset:
        """Add ids."""
        return self._apply("idset-union", _ranges_of(arg))

    def subtract(self, arg: IDsetLike) -> IDset:
        """Remove ids."""
        return self._apply("idset-difference", _ranges_of(arg))

    def union(self, *args: IDsetLike) -> IDset:
        """Give the ids that are in any of the sets."""
        return self.copy()._apply("idset-union", *map(_ranges_of, args))

    def intersect(self, *args: IDsetLike) -> IDset:
        """Give the ids that are in all of the sets."""
        return self.copy()._apply("idset-intersection", *map(_ranges_of, args))

    def difference(self, *args: IDsetLike) -> IDset:
        """Give the ids that are in none of the other sets."""
        return self.copy()._apply("idset-difference", *map(_ranges_of, args))

    def _apply(self, function: str, *others: _Ranges) -> IDset:
        for ranges in others:
            self._ranges = _call(function, [self._ranges, ranges])
        return self


def _span(start: int, end: int | None) -> tuple[int, int]:
    first, last = _checked(start), _checked(start if end is None else end)
    if last < first:
        raise ValueError(f"the range {first}-{last} runs backward")
    return first, last


def decode(string: str) -> IDset:
    """Read an idset."""
    return IDset(string)
