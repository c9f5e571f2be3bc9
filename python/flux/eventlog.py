# SPDX-License-Identifier: MPL-2.0
"""The entries of an eventlog (RFC 18)."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any


class EventLogEvent(dict[str, Any]):
    """One event, from its line of JSON or the mapping that the line stands for."""

    def __init__(self, event: str | Mapping[str, Any]) -> None:
        super().__init__(json.loads(event) if isinstance(event, str) else event)
        self.setdefault("context", {})

    @property
    def name(self) -> str:
        """What happened."""
        return str(self["name"])

    @property
    def timestamp(self) -> float:
        """When, in seconds since the epoch."""
        return float(self["timestamp"])

    @property
    def context(self) -> dict[str, Any]:
        """The details."""
        context: dict[str, Any] = self["context"]
        return context

    @property
    def context_string(self) -> str:
        """The details as JSON, or nothing if there are none."""
        return json.dumps(self.context, ensure_ascii=False, separators=(",", ":")) if self.context else ""

    def __str__(self) -> str:
        return f"{self.timestamp:.5f}: {self.name} {self.context}"
