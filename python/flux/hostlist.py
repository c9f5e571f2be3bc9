# SPDX-License-Identifier: MPL-2.0
"""Ordered lists of host names, such as `node[0-3],login` (RFC 29)."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator
from typing import Union, overload

from flux import _native

HostlistLike = Union["Hostlist", str, Iterable[str]]


def _names_of(hosts: HostlistLike) -> list[str]:
    if isinstance(hosts, Hostlist):
        return hosts.expand()
    text = hosts if isinstance(hosts, str) else ",".join(str(part) for part in map(_checked, hosts) if part)
    return list(_native.call("parse-hostlist", text)) if text else []


def _checked(part: object) -> object:
    if not isinstance(part, (str, Hostlist)):
        raise TypeError(f"a host name is a string, not {part!r}")
    return part


class Hostlist:
    """A list of hosts, from its text or any iterable of names. A host may be in it more than once."""

    def __init__(self, arg: HostlistLike = "") -> None:
        self._names = _names_of(arg)

    def __str__(self) -> str:
        return self.encode()

    def __repr__(self) -> str:
        return f"Hostlist({self.encode()!r})"

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __eq__(self, other: object) -> bool:
        return self._names == other._names if isinstance(other, Hostlist) else NotImplemented

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice | Iterable[int]) -> Hostlist: ...
    def __getitem__(self, index: int | slice | Iterable[int]) -> str | Hostlist:
        if isinstance(index, int):
            return self._names[index]
        return Hostlist(self._names[index] if isinstance(index, slice) else [self._names[each] for each in index])

    def encode(self) -> str:
        """Write the list in its short form."""
        return str(_native.call("format-hostlist", self._names))

    def count(self) -> int:
        """Give the number of hosts."""
        return len(self)

    def expand(self) -> list[str]:
        """Give the names."""
        return list(self._names)

    def copy(self) -> Hostlist:
        """Give another list with the same hosts."""
        return Hostlist(self)

    def append(self, *args: HostlistLike) -> int:
        """Add hosts at the end, and give how many."""
        names = [name for hosts in args for name in _names_of(hosts)]
        self._names += names
        return len(names)

    def delete(self, hosts: HostlistLike) -> int:
        """Remove hosts wherever they are, and give how many entries went."""
        unwanted, before = set(_names_of(hosts)), len(self)
        self._names = [name for name in self._names if name not in unwanted]
        return before - len(self)

    def sort(self) -> Hostlist:
        """Put the hosts in order of prefix, and then of number."""
        self._names = _native.call("sort-hostlist", self._names)
        return self

    def uniq(self) -> Hostlist:
        """Sort the hosts, and keep one of each."""
        self._names = list(dict.fromkeys(self._names))
        return self.sort()

    def find(self, host: str) -> int:
        """Give the first position of a host. One that is not there raises FileNotFoundError."""
        return self.index([host])[0]

    def index(self, hosts: HostlistLike, ignore_nomatch: bool = False) -> list[int]:
        """Give the first position of each of some hosts."""
        positions = {name: position for position, name in reversed(list(enumerate(self._names)))}
        names = _names_of(hosts)
        missing = [name for name in names if name not in positions]
        if missing and not ignore_nomatch:
            raise OSError(errno.ENOENT, f"host {missing[0]} is not in the list")
        return [positions[name] for name in names if name in positions]


def decode(arg: str) -> Hostlist:
    """Read a hostlist."""
    return Hostlist(arg)
