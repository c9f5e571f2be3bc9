# SPDX-License-Identifier: MPL-2.0
"""The workloads that HyperQueue has a counterpart of.

Its server listens on every interface, so it gets a network namespace that has only loopback. A PID namespace ends
whatever is left.
"""

import json
import os
import shlex
import statistics
from collections.abc import Iterator

from .everyday import REAL_JOBS
from .figures import Figure, milliseconds
from .instance import Shell

# Starts a server and a worker with $1 cores. Then it runs the other arguments $2 times, notes in the file `times`
# when each run begins and ends, and lists the jobs.
SCRIPT = """
cores=$1 runs=$2; shift 2
PATH=$PATH:/usr/sbin
ip link set lo up; hostname localhost
hq server start >server.log 2>&1 &
until hq server info >/dev/null 2>&1; do kill -0 $!; sleep 0.05; done
hq worker start --cpus="$cores" >worker.log 2>&1 &
hq worker wait 1 >/dev/null
for _ in $(seq "$runs"); do
    began=$EPOCHREALTIME; "$@" >/dev/null; echo "$began $EPOCHREALTIME"
done >times
hq --output-mode=json job list --all
"""


def seconds(shell: Shell, cores: int, tasks: int, runs: int = 1) -> float:
    """How long an array of `true` takes. Each task's output is kept, as it is under Flux."""
    command = f"hq submit --wait --array=1-{tasks} true"
    namespaces = "unshare --map-root-user --uts --net --pid --kill-child --mount-proc"
    jobs = json.loads(shell.output(f"{namespaces} bash -ec {shlex.quote(SCRIPT)} - {cores} {runs} {command}"))
    if [job["task_stats"]["finished"] for job in jobs] != [tasks] * runs:
        raise RuntimeError("not all of HyperQueue's tasks finished")
    spans = (map(float, line.split()) for line in (shell.directory / "times").read_text().splitlines())
    return statistics.median(end - began for began, end in spans)


def measure(workload: str, shell: Shell, factor: float) -> Iterator[Figure]:
    cores, count = os.cpu_count() or 1, int(REAL_JOBS * factor)
    if workload == "latency":
        yield milliseconds("one job", seconds(shell, cores, 1, runs=11))
    elif workload == "real":
        yield Figure("real jobs", count / seconds(shell, cores, count), "jobs/s")
    elif workload == "real-wide":
        yield Figure("real jobs, 32 at once", count / seconds(shell, 32, count), "jobs/s")
