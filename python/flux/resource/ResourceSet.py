# SPDX-License-Identifier: MPL-2.0
"""Sets of nodes, cores and GPUs: R (RFC 20)."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from flux import _native
from flux.hostlist import Hostlist
from flux.idset import IDset

_EMPTY: dict[str, Any] = {"version": 1, "execution": {"R_lite": [], "nodelist": []}}


class ResourceSet:
    """A set of resources, from R as text or as a mapping."""

    def __init__(self, arg: str | Mapping[str, Any] | None = None) -> None:
        self._r: dict[str, Any] = dict(json.loads(arg) if isinstance(arg, str) else arg or _EMPTY)
        summary = _native.call("summarize-resources", self._r)
        self.nnodes: int = summary["nnodes"]
        self.ncores: int = summary["ncores"]
        self.ngpus: int = summary["ngpus"]
        self.rlist: str = summary["rlist"]
        self._ranks: str = summary["ranks"]
        self._nodelist: str = summary["nodelist"]

    def __str__(self) -> str:
        return self.rlist

    def __repr__(self) -> str:
        return f"<ResourceSet {self.rlist}>"

    def __sub__(self, other: ResourceSet) -> ResourceSet:
        return self.diff(other)

    def __and__(self, other: ResourceSet) -> ResourceSet:
        return self.intersect(other)

    def __or__(self, other: ResourceSet) -> ResourceSet:
        return self.union(other)

    @property
    def ranks(self) -> IDset:
        """The ranks of its nodes."""
        return IDset(self._ranks)

    @property
    def nodelist(self) -> Hostlist:
        """Their hosts, in the same order."""
        return Hostlist(self._nodelist)

    @property
    def properties(self) -> str:
        """The names of their properties, joined by commas."""
        return ",".join(self._r["execution"].get("properties") or ())

    @property
    def expiration(self) -> float:
        """When an allocation ends, or 0."""
        return float(self._r["execution"].get("expiration", 0))

    def to_dict(self) -> dict[str, Any]:
        """Give R."""
        return dict(json.loads(self.encode()))

    def encode(self) -> str:
        """Give R as text."""
        return json.dumps(self._r)

    def diff(self, *args: ResourceSet) -> ResourceSet:
        """Give what is in none of the other sets."""
        return self._combine("resources-difference", args)

    def intersect(self, *args: ResourceSet) -> ResourceSet:
        """Give what is in all of the sets."""
        return self._combine("resources-intersection", args)

    def union(self, *args: ResourceSet) -> ResourceSet:
        """Give what is in any of the sets."""
        return self._combine("resources-union", args)

    def _combine(self, function: str, others: tuple[ResourceSet, ...]) -> ResourceSet:
        combined = self._r
        for other in others:
            combined = _native.call(function, [combined, other._r])
        return ResourceSet(combined)
