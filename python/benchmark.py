# SPDX-License-Identifier: MPL-2.0
"""Measure real jobs a second through FluxExecutor, against F, the rate at which `xargs -P2` starts /bin/true.

flux start flux python python/benchmark.py [JOBS]
"""

import statistics
import subprocess
import sys
import time

from flux.job import FluxExecutor, JobspecV1

YARDSTICK_PROCESSES = 2000


def yardstick() -> float:
    """Give F, the median of three runs."""
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(["xargs", "-P2", "-n1", "/bin/true"], input=b"x\n" * YARDSTICK_PROCESSES, check=True)
        rates.append(YARDSTICK_PROCESSES / (time.perf_counter() - start))
    return statistics.median(rates)


def main() -> None:
    """Time from making the executor until every job is inactive. Each job has a jobspec of its own."""
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    f = yardstick()
    start, cpu_start = time.perf_counter(), time.process_time()
    with FluxExecutor() as executor:
        futures = [executor.submit(JobspecV1.from_command(["/bin/true", str(index)])) for index in range(count)]
    rate, cpu = count / (time.perf_counter() - start), time.process_time() - cpu_start
    if any(future.result() for future in futures):
        sys.exit("some jobs failed")
    print(f"{count} jobs: {rate:.0f} jobs/s = {rate / f:.2f} F (F = {f:.0f}/s)")
    print(f"Python's own processor time: {cpu / count * 1e6:.0f} us a job")


if __name__ == "__main__":
    main()
