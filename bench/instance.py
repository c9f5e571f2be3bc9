# SPDX-License-Identifier: MPL-2.0
"""An instance to measure: how it is started, given commands, weighed and ended."""

import json
import os
import shlex
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MARK = "BENCHED_INSTANCE"


@dataclass
class Shell:
    """Runs commands in a scratch directory, with one build's `flux` and little else in the environment."""

    directory: Path
    environment: dict[str, str]

    def output(self, script: str) -> str:
        words = ["bash", "-euo", "pipefail", "-c", script]
        return self._run(words, subprocess.PIPE).stdout.strip()

    def seconds(self, command: str) -> float:
        """How long a command takes. No shell stands in front of it."""
        words, began = shlex.split(command), time.perf_counter()
        self._run(words, subprocess.DEVNULL)
        return time.perf_counter() - began

    def typical_seconds(self, command: str, runs: int = 11) -> float:
        return statistics.median(self.seconds(command) for _ in range(runs))

    def _run(self, words: list[str], stdout: int) -> "subprocess.CompletedProcess[str]":
        result = subprocess.run(
            words,
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            raise RuntimeError(f"{shlex.join(words)[:500]} exited with {result.returncode}: {result.stderr[-2000:]}")
        return result


@contextmanager
def scratch(bindir: Path) -> Iterator[Shell]:
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        variables = {"PATH": f"{bindir}:/usr/bin:/bin", "HOME": name, "LANG": "C.UTF-8", "FLUX_URI_RESOLVE_LOCAL": "t"}
        yield Shell(Path(name), variables)


@dataclass
class Instance(Shell):
    """A shell whose commands reach a running instance."""

    began: float
    is_killed: bool = False

    def age(self) -> float:
        """The seconds since `flux start` was run."""
        return time.perf_counter() - self.began

    def megabytes(self) -> float:
        """The proportional set size of all that `flux start` has started."""
        mark, kilobytes = f"{MARK}={self.directory}".encode(), 0
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if mark in (process / "environ").read_bytes().split(b"\0"):
                    lines = (process / "smaps_rollup").read_text().splitlines()
                    kilobytes += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
            except OSError:
                continue
        return kilobytes / 1024

    def check_completed(self, count: int) -> None:
        """Fails unless so many jobs have completed, since a figure counts only then."""
        deadline = time.monotonic() + 30
        while (done := json.loads(self.output("flux job stats"))["successful"]) != count:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{done} jobs completed, and {count} should have")
            time.sleep(0.1)

    def kill(self) -> None:
        """Ends the instance without waiting for it to cancel its jobs."""
        os.kill(int(self.output("flux getattr broker.pid")), signal.SIGKILL)
        self.is_killed = True


@contextmanager
def start(shell: Shell, options: str = "", config: str = "") -> Iterator[Instance]:
    (shell.directory / "config.toml").write_text(config)
    program = ["sh", "-c", 'echo "$FLUX_URI"; cat']
    words = ["flux", "start", *shlex.split(options), "--config-path=config.toml", *program]
    environment = shell.environment | {MARK: str(shell.directory), "TMPDIR": str(shell.directory)}
    began = time.perf_counter()
    with subprocess.Popen(
        words, cwd=shell.directory, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None
        if not (uri := process.stdout.readline().strip()):
            raise RuntimeError(f"{shlex.join(words)} did not start")
        instance = Instance(shell.directory, shell.environment | {"FLUX_URI": uri}, began)
        yield instance
    if process.returncode != 0 and not instance.is_killed:
        raise RuntimeError(f"{shlex.join(words)} exited with {process.returncode}")
