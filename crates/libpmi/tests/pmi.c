/* SPDX-License-Identifier: MPL-2.0 */
/* Calls libpmi.so as a process of any rank would, and prints its place. With an argument it aborts. */
#include <assert.h>
#include <pmi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    int flag, rank, size, number, count, clique[16];
    char kvs[64], key[64], value[1024];

    assert(PMI_Barrier() == PMI_ERR_INIT);
    assert(PMI_Init(NULL) == PMI_ERR_INVALID_ARG);
    assert(PMI_Initialized(&flag) == 0 && !flag);
    assert(PMI_Init(&flag) == 0 && !flag);
    assert(PMI_Initialized(&flag) == 0 && flag);
    if (argc > 1) PMI_Abort(7, argv[1]);

    assert(PMI_Get_rank(&rank) == 0 && PMI_Get_size(&size) == 0);
    assert(PMI_Get_universe_size(&number) == 0 && number == size);
    assert(PMI_Get_appnum(&number) == 0 && number == 0);
    assert(PMI_KVS_Get_value_length_max(&number) == 0 && number == 1024);
    assert(PMI_KVS_Get_my_name(kvs, 1) == PMI_ERR_INVALID_LENGTH);
    assert(PMI_KVS_Get_my_name(kvs, sizeof kvs) == 0);
    assert(PMI_Get_id(key, sizeof key) == 0 && !strcmp(key, kvs));

    sprintf(key, "key-%d", rank);
    assert(PMI_KVS_Put(kvs, NULL, "x") == PMI_ERR_INVALID_KEY);
    assert(PMI_KVS_Put(kvs, key, key) == 0 && PMI_KVS_Commit(kvs) == 0);
    assert(PMI_Publish_name(key, "port") == 0 && PMI_Barrier() == 0);
    sprintf(key, "key-%d", (rank + 1) % size);
    assert(PMI_KVS_Get(kvs, key, value, sizeof value) == 0 && !strcmp(value, key));
    assert(PMI_KVS_Get(kvs, key, value, strlen(key)) == PMI_ERR_INVALID_LENGTH);
    assert(PMI_KVS_Get(kvs, "absent", value, sizeof value) == PMI_ERR_INVALID_KEY);
    assert(PMI_Lookup_name(key, value) == 0 && !strcmp(value, "port"));
    assert(PMI_Unpublish_name(key) == 0 && PMI_Lookup_name(key, value) == PMI_FAIL);
    assert(PMI_KVS_Create(value, sizeof value) == PMI_FAIL);

    assert(PMI_Get_clique_size(&count) == 0);
    assert(PMI_Get_clique_ranks(clique, count - 1) == PMI_ERR_INVALID_LENGTH);
    assert(PMI_Get_clique_ranks(clique, 16) == 0);
    printf("%d of %d, among %d from %d\n", rank, size, count, clique[0]);
    return PMI_Finalize();
}
