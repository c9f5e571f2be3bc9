# SPDX-License-Identifier: MPL-2.0
"""The measurements of a workload, and the baseline that they are compared with."""

import os
import statistics
from dataclasses import dataclass
from pathlib import Path

from .instance import scratch


@dataclass
class Figure:
    """One measurement. A goal is in F for a rate, in T for a time, and otherwise in the figure's own unit."""

    name: str
    value: float
    unit: str
    goal: float | None = None

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def against(self, floor: float) -> tuple[float, str]:
        if self.is_rate:
            return self.value / floor, "F"
        return (self.value / 1000 * floor, "T") if self.unit == "ms" else (self.value, self.unit)

    def meets_goal(self, floor: float) -> bool:
        ratio, _ = self.against(floor)
        return self.goal is None or (ratio >= self.goal if self.is_rate else ratio <= self.goal)


def milliseconds(name: str, seconds: float, goal: float | None = None) -> Figure:
    return Figure(name, seconds * 1000, "ms", goal)


def rounded(value: float) -> str:
    """Three significant digits, with no exponent."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:g}"


def spawn_floor() -> float:
    """F: how many times a second `xargs` starts /bin/true on all cores, keeping no record."""
    count = 2000
    with scratch(Path("/usr/bin")) as shell:
        (shell.directory / "lines").write_text("-\n" * count)
        command = f"xargs --arg-file=lines --max-args=1 --max-procs={os.cpu_count()} /bin/true"
        return statistics.median(count / shell.seconds(command) for _ in range(3))
