# SPDX-License-Identifier: MPL-2.0
"""Workloads at the largest sizes. Each runs at its size and at a tenth of it.

A figure in microseconds is a cost for each job or node, and may at most double between the two.
"""

import random
import time
from collections.abc import Callable, Iterator
from math import ceil

from .figures import Figure, milliseconds
from .instance import Instance, Shell, start
from .machines import NODES_IN_RACK, WIDE, WIDE_OPTIONS, fake, in_racks, mock

COST = "µs"


def cost(name: str, seconds: float, count: int) -> Figure:
    return Figure(name, seconds * 1e6 / count, COST)


def pending(shell: Shell, factor: float) -> Iterator[Figure]:
    """Jobs that all differ wait in the scheduler for the whole node, of which another job holds a core."""
    count = int(1_000_000 * factor)
    with start(shell, WIDE_OPTIONS, WIDE) as flux:
        flux.output("flux submit --wait-event=start -o cpu-affinity=off sleep inf")
        seconds = flux.seconds(f"flux submit --quiet --cc=1-{count} -n32 --job-name=case{{cc}} true --seed={{cc}}")
        yield cost("submission", seconds, count)
        yield Figure("memory", flux.megabytes(), "MB", 1500)
        yield milliseconds("flux jobs", flux.typical_seconds("flux jobs"), 100)
        yield milliseconds("an urgent job", flux.typical_seconds("flux run --urgency=31 -o cpu-affinity=off true"), 100)
        flux.kill()


def finished(shell: Shell, factor: float) -> Iterator[Figure]:
    lot = 20_000
    lots = max(1, round(50 * factor))
    options = f"-Sstatedir={shell.directory}/state"
    with start(shell, options, fake(16)) as flux:
        seconds = sum(flux.seconds(f"flux submit --quiet --wait --cc=1-{lot} {mock('1ms')} true") for _ in range(lots))
        flux.check_completed(lot * lots)
        yield cost("a job", seconds, lot * lots)
        yield Figure("memory", flux.megabytes(), "MB", 300)
        yield milliseconds("flux jobs -a", flux.typical_seconds("flux jobs -a"), 100)
    with start(shell, options, fake(16)) as flux:
        flux.output(f"flux jobs -a; flux run {mock('1ms')} true")
        yield milliseconds("restart, a listing and a job", flux.age(), 4000)
        flux.check_completed(lot * lots + 1)
        yield Figure("memory after it", flux.megabytes(), "MB", 300)


def racks(shell: Shell, factor: float) -> Iterator[Figure]:
    """Long jobs hold 90% of the nodes. A job for 20% has the reservation, and all others are backfilled around it.

    Half as many jobs again are submitted as are to wait, and the clock stops when that many have started.
    """
    nodes, waiting = int(100_000 * factor), int(10_000 * factor)
    chance = random.Random(1)
    with start(shell, config=in_racks(nodes, shell.directory)) as flux:
        flux.output(f"flux run {mock('1ms')} true")
        yield cost("start, for a node", flux.age(), nodes)
        flux.output(f"flux resource property add new {nodes // 2}-{nodes - 1}")
        flux.output(f"flux resource property add fast {nodes // 4}-{3 * nodes // 4}")
        fill(flux, nodes, chance)
        flux.output(f"flux submit -x -N{nodes // 5} -t1h {mock('1h')} true; flux queue stop --quiet")
        timed = waiting // 2
        submit_mixed(flux, waiting + timed, chance)
        began = time.time()
        flux.output("flux queue start --quiet")
        while len(starts := start_times(flux)) < timed:
            time.sleep(1)
        seconds = sorted(starts)[timed - 1] - began
        yield cost("an allocation", seconds, timed)
        yield Figure("allocations", timed / seconds, "jobs/s", 1)
        yield Figure("memory", flux.megabytes(), "MB")
        flux.kill()


def fill(flux: Instance, nodes: int, chance: random.Random) -> None:
    """Gives each rack's nodes to ten jobs, and ends one in ten of those, so that the free nodes are scattered."""
    width = NODES_IN_RACK // 10
    hours = "".join(f"{chance.uniform(2, 48):.2f}h\n" for _ in range(nodes // width))
    (flux.directory / "limits").write_text(hours)
    jobs = flux.output(f"flux bulksubmit --wait-event=start -x -N{width} -t{{}} {mock('2d')} true :::: limits").split()
    flux.output(f"flux cancel {' '.join(chance.sample(jobs, len(jobs) // 10))}")


def submit_mixed(flux: Instance, count: int, chance: random.Random) -> None:
    shapes = [
        *(f"slot={width}/node" for width in (1, 2, 4, 8, 16, 32, 64)),
        *(f"slot={slots}/core={cores}" for slots in (1, 4, 16, 64) for cores in (1, 4)),
        *(f"slot={slots}/[core=8;gpu]" for slots in (1, 4, 16)),
        *(f"node={width}/slot/[core=16;memory=32{{unit:GB}}]" for width in (1, 2, 8)),
        *(f"rack{{-x}}/slot={width}/node" for width in (2, 4, 8)),
    ]
    constraints = ["rank:0-999999", "new", "fast", "not new", "new and fast", "new or fast"]
    limits = ["5m", "10m", "15m", "30m", "45m", "1h", "2h", "4h", "8h", "12h", "1d", "2d"]
    for name, choices in ("shapes", shapes), ("constraints", constraints), ("limits", limits):
        (flux.directory / name).write_text("\n".join(chance.choices(choices, k=count)) + "\n")
    job = f"--job-name=mixed --resources-shape={{0}} --requires={{1}} -t{{2}} {mock('0.1s')} true"
    flux.output(f"flux bulksubmit --quiet {job} :::: shapes ::::+ constraints ::::+ limits")


def start_times(flux: Instance) -> list[float]:
    listing = flux.output("flux jobs -c0 -f running,completed --name=mixed --no-header -o {t_run}")
    return [float(word) for word in listing.split()]


def brokers(shell: Shell, factor: float) -> Iterator[Figure]:
    count = ceil(512 * factor)
    with start(shell, f"--test-size={count}") as flux:
        yield cost("start, for a broker", flux.age(), count)
        yield cost("a job on all, for a broker", flux.typical_seconds(f"flux run -N{count} true", 5), count)
        yield Figure("memory", flux.megabytes(), "MB")


def clients(shell: Shell, factor: float) -> Iterator[Figure]:
    """Each client runs `flux submit` for one job at a time."""
    count, each = ceil(200 * factor), 25
    with start(shell, config=fake(16)) as flux:
        client = f"for job in $(seq {each}); do flux submit --quiet {mock('1ms')} true; done"
        seconds = flux.seconds(f"sh -c 'for client in $(seq {count}); do {client} & done; wait; flux queue drain'")
        flux.check_completed(count * each)
        yield cost("a job", seconds, count * each)


def nested(shell: Shell, factor: float) -> Iterator[Figure]:
    """Eight instances within one run real jobs."""
    count, each = 8, int(10_000 * factor)
    with start(shell, WIDE_OPTIONS, WIDE) as flux:
        inner = f"flux submit --quiet --wait --cc=1-{each} -o cpu-affinity=off true"
        batch = f"flux batch --quiet -n4 -o cpu-affinity=off --wrap {inner}"
        seconds = flux.seconds(f"sh -ec 'for job in $(seq {count}); do {batch}; done; flux queue drain'")
        flux.check_completed(count)
        yield cost("a job", seconds, count * each)
        yield Figure("real jobs", count * each / seconds, "jobs/s")


WORKLOADS: dict[str, Callable[[Shell, float], Iterator[Figure]]] = {
    "pending": pending,
    "finished": finished,
    "racks": racks,
    "many-brokers": brokers,
    "clients": clients,
    "nested": nested,
}
