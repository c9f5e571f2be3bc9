# SPDX-License-Identifier: MPL-2.0
"""How long an Open MPI 5 program takes as a job, and under its own `mpirun`."""

import statistics
from pathlib import Path

from .figures import Figure, milliseconds
from .instance import Shell, start

BROKERS = 8
TASKS_PER_BROKER = 4
RUNS = 7

PROGRAM = """
#include <mpi.h>
int main(int argc, char **argv) {
    int one = 1, sum = 0;
    MPI_Init(&argc, &argv);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    return sum != TASKS;
}
"""

# Both runs use shared memory within a node, and loopback between nodes.
SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def measure(shell: Shell, prefix: Path) -> tuple[Figure, Figure]:
    """The time of the job, and that of `mpirun`. The two take turns, so that a busy machine slows both alike."""
    tasks = BROKERS * TASKS_PER_BROKER
    (shell.directory / "reduce.c").write_text(PROGRAM)
    shell.environment |= SETTINGS | {"PREFIX": str(prefix), "TMPDIR": str(shell.directory)}
    shell.output(f'cc reduce.c -DTASKS={tasks} -I"$PREFIX/include" -L"$PREFIX/lib" -lmpi -Wl,-rpath,"$PREFIX/lib"')
    job = f"flux run -N{BROKERS} --tasks-per-node={TASKS_PER_BROKER} ./a.out"
    mpirun = f"'{prefix}/bin/mpirun' --allow-run-as-root --oversubscribe -n {tasks} ./a.out"
    with start(shell, f"--test-size={BROKERS}") as flux:
        turns = [(flux.seconds(job), shell.seconds(mpirun)) for _ in range(RUNS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    name = f"{tasks} MPI tasks on {BROKERS} brokers"
    return milliseconds(name, ours), milliseconds(name, theirs)
