# SPDX-License-Identifier: MPL-2.0
"""Workloads that any Flux can run. Each takes a factor for its number of jobs or bytes."""

import secrets
from collections.abc import Callable, Iterator

from .figures import Figure, milliseconds
from .instance import Shell, start
from .machines import WIDE, WIDE_OPTIONS, fake, mock

REAL_JOBS = 2000


def startup(shell: Shell, _: float) -> Iterator[Figure]:
    yield milliseconds("start and stop", shell.typical_seconds("flux start true", 3))


def latency(shell: Shell, _: float) -> Iterator[Figure]:
    with start(shell) as flux:
        yield milliseconds("one job", flux.typical_seconds("flux run true"))
        yield milliseconds("a listing", flux.typical_seconds("flux jobs -a"))


def sweep(shell: Shell, name: str, count: int, job: str, options: str = "", config: str = "") -> Iterator[Figure]:
    with start(shell, options, config) as flux:
        seconds = flux.seconds(f"flux submit --quiet --wait --cc=1-{count} {job} true")
        flux.check_completed(count)
        yield Figure(name, count / seconds, "jobs/s")
        yield Figure(f"{name}: memory", flux.megabytes(), "MB")


def real(shell: Shell, factor: float) -> Iterator[Figure]:
    return sweep(shell, "real jobs", int(REAL_JOBS * factor), "")


def real_wide(shell: Shell, factor: float) -> Iterator[Figure]:
    return sweep(shell, "real jobs, 32 at once", int(REAL_JOBS * factor), "-o cpu-affinity=off", WIDE_OPTIONS, WIDE)


def mock_jobs(shell: Shell, factor: float) -> Iterator[Figure]:
    return sweep(shell, "mock jobs", int(10_000 * factor), mock("1ms"), config=fake(16))


def durable(shell: Shell, factor: float) -> Iterator[Figure]:
    (state := shell.directory / "state").mkdir()
    return sweep(shell, "mock jobs, durable", int(10_000 * factor), mock("1ms"), f"-Sstatedir={state}", fake(16))


def held(shell: Shell, factor: float) -> Iterator[Figure]:
    """Jobs that never run, each with the 4 KB of environment that a cluster's login shell has."""
    count = int(20_000 * factor)
    with start(shell) as flux:
        flux.environment |= {f"MODULE_{number}": secrets.token_hex(35) for number in range(50)}
        idle = flux.megabytes()
        yield Figure(
            "held jobs", count / flux.seconds(f"flux submit --quiet --urgency=0 --cc=1-{count} true"), "jobs/s"
        )
        yield Figure("held jobs: memory for each", (flux.megabytes() - idle) * 1024 / count, "KB")
        yield milliseconds("held jobs: listing all", flux.seconds("flux jobs --count=0 --no-header -o {id}"))


def output(shell: Shell, factor: float) -> Iterator[Figure]:
    size = int(50_000_000 * factor)
    with start(shell) as flux:
        task = f"yes {'0123456789' * 8} | head -c {size}"
        seconds = flux.seconds(f"bash -c 'test $(flux run sh -c \"{task}\" | wc -c) = {size}'")
        yield Figure("output", size / 1e6 / seconds, "MB/s")


def big_machine(shell: Shell, factor: float) -> Iterator[Figure]:
    count = int(500 * factor)
    (shell.directory / "widths").write_text("".join(f"{1 << (3 * job % 10)}\n" for job in range(count)))
    with start(shell, config=fake(16_384)) as flux:
        flux.output(f"flux run {mock('1ms')} true")
        yield milliseconds("16,384 nodes: to the first finished job", flux.age())
        seconds = flux.seconds(f"flux bulksubmit --quiet --wait -x -N{{}} -t10m {mock('10ms')} true :::: widths")
        flux.check_completed(count + 1)
        yield Figure("16,384 nodes: jobs of 1 to 512", count / seconds, "jobs/s")
        yield Figure("16,384 nodes: memory", flux.megabytes(), "MB")


def brokers(shell: Shell, _: float) -> Iterator[Figure]:
    with start(shell, "--test-size=64") as flux:
        yield milliseconds("64 brokers: start", flux.age())
        yield milliseconds("64 brokers: one job on all", flux.typical_seconds("flux run -N64 true", 3))


WORKLOADS: dict[str, Callable[[Shell, float], Iterator[Figure]]] = {
    "start": startup,
    "latency": latency,
    "real": real,
    "real-wide": real_wide,
    "mock": mock_jobs,
    "durable": durable,
    "held": held,
    "output": output,
    "big-machine": big_machine,
    "brokers": brokers,
}
