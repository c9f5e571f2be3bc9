/* SPDX-License-Identifier: MPL-2.0 */
/* Calls libpmi2.so as a process of any rank would, and prints its place. Ranks must be placed in blocks. */
#include <assert.h>
#include <pmi2.h>
#include <stdio.h>
#include <string.h>

int main(void) {
    int rank, size, count, found, length;
    char key[PMI2_MAX_KEYLEN], value[PMI2_MAX_VALLEN], first[PMI2_MAX_ATTRVALUE];

    assert(!PMI2_Initialized() && PMI2_KVS_Fence() == PMI2_ERR_INIT);
    assert(PMI2_Init(NULL, &size, &rank, NULL) == 0 && PMI2_Initialized());
    assert(PMI2_Info_GetSize(&count) == 0);

    sprintf(value, "%d", rank);
    if (rank % count == 0) assert(PMI2_Info_PutNodeAttr("first", value) == 0);
    assert(PMI2_Info_GetNodeAttr("first", first, sizeof first, &found, 1) == 0 && found);
    assert(PMI2_Info_GetNodeAttr("absent", value, sizeof value, &found, 0) == 0 && !found);
    assert(PMI2_Info_GetJobAttr("universeSize", value, sizeof value, &found) == 0 && found);
    assert(PMI2_Info_GetJobAttr("absent", value, sizeof value, &found) == 0 && !found);

    sprintf(key, "key-%d", rank);
    assert(PMI2_KVS_Put(key, key) == 0 && PMI2_Nameserv_publish(key, NULL, "port") == 0 && PMI2_KVS_Fence() == 0);
    sprintf(key, "key-%d", (rank + 1) % size);
    assert(PMI2_KVS_Get(NULL, PMI2_ID_NULL, key, value, sizeof value, &length) == 0 && !strcmp(value, key));
    assert(PMI2_KVS_Get(NULL, PMI2_ID_NULL, key, value, 4, &length) == 0 && !strcmp(value, "key") && length == -5);
    assert(PMI2_Nameserv_lookup(key, NULL, value, sizeof value) == 0 && !strcmp(value, "port"));
    assert(PMI2_Job_Disconnect("other") == PMI2_FAIL);

    assert(PMI2_Info_GetNodeAttr("first", value, sizeof value, &found, 0) == 0 && !strcmp(value, first));
    printf("%d of %d, among %d from %s\n", rank, size, count, first);
    return PMI2_Finalize();
}
