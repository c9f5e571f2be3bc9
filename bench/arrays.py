# SPDX-License-Identifier: MPL-2.0
"""Each command on an array of a million jobs, and its counterpart in Python, while a prober measures the broker.

The jobs wait in the scheduler for the whole node, of which another job holds a core.
"""

import json
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .figures import Figure, milliseconds
from .instance import Instance, Shell, start
from .machines import WIDE, WIDE_OPTIONS

JOBS = 1_000_000

# The goals, in T and in megabytes.
MOST_WAIT = 200
MOST_SUBMISSION = 4000
MOST_LINE = 20
MOST_MEMORY = 200

BULKSUBMIT = "flux bulksubmit --quiet -n32 --table=table.csv --job-name={case}"

# The command for each action. array_calls.py has the calls of Python, under the same names.
COMMANDS = {
    "copies": "flux submit --quiet -n32 --cc=1-COUNT true",
    "cc": "flux submit --quiet -n32 --cc=1-COUNT true --seed={cc}",
    "table": f"{BULKSUBMIT} true --rate={{rate}}",
    "resume": f"{BULKSUBMIT} --resume true --rate={{rate}}",
    "line": "flux jobs --arrays",
    "page": "flux jobs @ID",
    "jobs": "flux jobs --count=0 @ID",
    "dependency": "flux submit -n32 --dependency=afterok:@ID true",
    "bound": "flux update @ID max-running=10",
    "lift": "flux update @ID max-running=0",
    "urgency": "flux job urgency @ID 20",
    "update": "flux update @ID duration=1h",
    "cancel": "flux cancel @ID",
    "status": "sh -c 'flux job status @ID; test $? = 1'",
    "rerun": "flux job rerun @ID",
}


@dataclass
class Step:
    """How long an action took, and the longest that the broker kept the prober waiting because of it."""

    time: Figure
    wait: Figure


class Campaign:
    """An instance with one array, on which actions are timed."""

    def __init__(self, flux: Instance, prober: "subprocess.Popen[str]", count: int, uses_python: bool) -> None:
        self.flux, self.prober, self.count, self.uses_python = flux, prober, count, uses_python
        self.broker = int(flux.output("flux getattr broker.pid"))
        self.array = ""

    def submit(self, name: str, action: str) -> Iterator[Step | Figure]:
        yield self.time(name, action, MOST_SUBMISSION)
        self.array = self.flux.output("flux jobs --arrays --no-header -o {id}")
        self.check("npending")
        yield Figure(f"{name}: memory", self.flux.megabytes(), "MB", MOST_MEMORY)

    def time(self, name: str, action: str, goal: float | None = None, runs: int = 1) -> Step:
        self._longest_wait()
        seconds = statistics.median(self._seconds(action) for _ in range(runs))
        self._wait_until_idle()
        return Step(milliseconds(name, seconds, goal), milliseconds(name, self._longest_wait(), MOST_WAIT))

    def command(self, action: str) -> str:
        return COMMANDS[action].replace("COUNT", str(self.count)).replace("@ID", self.array)

    def check(self, tally: str) -> None:
        """Fails unless there is one array, and the tally has all its jobs, since a figure counts only then."""
        self._wait_until_idle()
        arrays = json.loads(self.flux.output("flux jobs --arrays -a --json"))["arrays"]
        found = [(array["njobs"], array[tally]) for array in arrays]
        if found != [(self.count, self.count)]:
            raise RuntimeError(f"njobs and {tally} should both be {self.count} in one array, and are {found}")

    def _seconds(self, action: str) -> float:
        if not self.uses_python:
            return self.flux.seconds(self.command(action))
        words = [*python("array_calls.py"), action, str(self.count), self.array]
        return float(self.flux.output(shlex.join(words)))

    def _longest_wait(self) -> float:
        """The prober's longest wait since this was last called."""
        assert self.prober.stdin is not None
        assert self.prober.stdout is not None
        print(file=self.prober.stdin, flush=True)
        return float(self.prober.stdout.readline())

    def _wait_until_idle(self) -> None:
        """Waits until the broker uses under a fifth of a core, since it may go on working after it has answered."""
        interval = 0.2
        while True:
            before = processor_seconds(self.broker)
            time.sleep(interval)
            if processor_seconds(self.broker) - before < interval / 5:
                return


def processor_seconds(pid: int) -> float:
    """The user and system time of a process so far."""
    after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = after_name[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def python(script: str) -> list[str]:
    return ["flux", "python", str(Path(__file__).parent.absolute() / script)]


@contextmanager
def campaign(shell: Shell, count: int, uses_python: bool) -> Iterator[Campaign]:
    with start(shell, WIDE_OPTIONS, WIDE) as flux:
        try:
            flux.output("flux submit --wait-event=start -o cpu-affinity=off sleep inf")
            with subprocess.Popen(
                python("prober.py"), env=flux.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            ) as prober:
                yield Campaign(flux, prober, count, uses_python)
        finally:
            flux.kill()


def measure(shell: Shell, count: int, uses_python: bool) -> Iterator[Step | Figure]:
    with campaign(shell, count, uses_python) as jobs:
        yield from jobs.submit("submit equal copies", "copies")
        yield jobs.time("list arrays", "line", MOST_LINE, runs=5)
        if not uses_python:
            yield jobs.time("list its first 1,000 jobs", "page")
        yield jobs.time("list all its jobs", "jobs")
        yield jobs.time("depend on it", "dependency")
        yield jobs.time("set a bound", "bound")
        yield jobs.time("lift the bound", "lift")
        if uses_python:
            # Python has no calls that change every job of an array.
            jobs.flux.output(jobs.command("cancel"))
        else:
            yield jobs.time("urgency", "urgency")
            yield jobs.time("update", "update")
            yield jobs.time("cancel", "cancel")
            yield jobs.time("status", "status")
        jobs.check("ncanceled")
        yield jobs.time("rerun", "rerun")
        jobs.check("npending")

    with campaign(shell, count, uses_python) as jobs:
        yield from jobs.submit("submit with {cc}", "cc")

    rows = "".join(f"case{row},{row / 1000}\n" for row in range(count))
    (shell.directory / "table.csv").write_text(f"case,rate\n{rows}")
    with campaign(shell, count, uses_python) as jobs:
        yield from jobs.submit("submit a table", "table")
        yield jobs.time("resume it", "resume")
        jobs.check("npending")


WORKLOADS: dict[str, Callable[[Shell, int], Iterator[Step | Figure]]] = {
    "array-commands": lambda shell, count: measure(shell, count, uses_python=False),
    "array-python": lambda shell, count: measure(shell, count, uses_python=True),
}
