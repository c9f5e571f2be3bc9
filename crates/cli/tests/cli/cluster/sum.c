/* SPDX-License-Identifier: MPL-2.0 */
/* Sums the ranks, and counts those on the first node. With `abort` the last rank aborts; with `names` it looks up what
 * the first has published; with `hold` the last makes the file `up`, and keeps the others waiting until there is `go`. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    char port[MPI_MAX_PORT_NAME] = "harbour";
    int rank, size, sum, neighbours;
    MPI_Comm node;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!strcmp(mode, "abort") && rank == size - 1) MPI_Abort(MPI_COMM_WORLD, 7);
    if (!strcmp(mode, "names")) {
        if (rank == 0) MPI_Publish_name("service", MPI_INFO_NULL, port);
        MPI_Barrier(MPI_COMM_WORLD);
        memset(port, 0, sizeof port);
        if (rank == size - 1 && MPI_Lookup_name("service", MPI_INFO_NULL, port) == MPI_SUCCESS) puts(port);
        return MPI_Finalize();
    }
    if (!strcmp(mode, "hold") && rank == size - 1) {
        fclose(fopen("up", "w"));
        while (access("go", F_OK)) usleep(20000);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    if (rank == 0) printf("%d ranks, %d on a node, sum to %d\n", size, neighbours, sum);
    MPI_Comm_free(&node);
    return MPI_Finalize();
}
