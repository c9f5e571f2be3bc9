# SPDX-License-Identifier: MPL-2.0
"""The workloads that HyperQueue has a counterpart of, run through its Python package.

Its server listens on every interface, so it gets a network namespace that has only loopback.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from .everyday import REAL_JOBS
from .figures import Figure
from .instance import Shell

# Prints the seconds that COUNT tasks take on a worker with CORES cores. The package's wait looks only once a second, so
# the clock stops when the last task's output file is made.
PROGRAM = """
import pathlib, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
cores, count = map(int, sys.argv[1:])
with LocalCluster(worker_config=WorkerConfig(cores=cores)) as cluster:
    client = cluster.client()
    for size in 1, count:
        job = Job()
        for _ in range(size):
            job.program(["/bin/true"])
        began = time.time()
        assert client.wait_for_jobs([client.submit(job)])
print(max(path.stat().st_mtime for path in pathlib.Path().rglob("*.stdout")) - began)
"""


def measure(workload: str, python: Path, shell: Shell, factor: float) -> Iterator[Figure]:
    def rate(cores: int) -> float:
        count = int(REAL_JOBS * factor)
        (shell.directory / "tasks.py").write_text(PROGRAM)
        inside = f"ip link set lo up; hostname localhost; {python} tasks.py {cores} {count}"
        return count / float(shell.output(f"unshare -run sh -ec '{inside}'").split()[-1])

    if workload == "real":
        yield Figure("real jobs", rate(os.cpu_count() or 1), "jobs/s")
    elif workload == "real-wide":
        yield Figure("real jobs, 32 at once", rate(32), "jobs/s")
