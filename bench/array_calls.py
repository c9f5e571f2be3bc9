# SPDX-License-Identifier: MPL-2.0
"""Makes one call of the Python package on an array, and prints its seconds. It is run by `flux python`.

The arguments are the call's name, the number of jobs, and `@ID` if there is an array already.
"""

import sys
import time
from collections.abc import Callable

import flux
import flux.job


def waiting_job(*arguments: str, name: str | None = None) -> flux.job.JobspecV1:
    return flux.job.JobspecV1.from_command(["true", *arguments], num_tasks=32, name=name)


def main() -> None:
    name, count, array = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:])
    handle, copies = flux.Flux(), range(1, count + 1)
    plain, seeded, from_row = waiting_job(), waiting_job("--seed={cc}"), waiting_job("--rate={rate}", name="{case}")
    calls: dict[str, Callable[[], object]] = {
        "copies": lambda: flux.job.submit_array(handle, plain, cc=copies),
        "cc": lambda: flux.job.submit_array(handle, seeded, cc=copies),
        "table": lambda: flux.job.submit_array(handle, from_row, table="table.csv"),
        "resume": lambda: flux.job.submit_array(handle, from_row, table="table.csv", resume=True),
        "line": lambda: flux.job.list_arrays(handle),
        "jobs": lambda: flux.job.array_jobs(handle, array),
        "dependency": lambda: flux.job.submit(handle, plain, dependencies=f"afterok:{array}"),
        "bound": lambda: flux.job.set_array_bounds(handle, array, max_running=10),
        "lift": lambda: flux.job.set_array_bounds(handle, array, max_running=0),
        "rerun": lambda: flux.job.rerun(handle, array),
    }
    began = time.perf_counter()
    calls[name]()
    print(time.perf_counter() - began)


main()
