/* SPDX-License-Identifier: MPL-2.0 */
/* The PMI-2 interface, carried over the PMI-1 wire protocol. Link with -lpmi2.
 *
 * The library talks to the launcher through PMI_FD. Without that variable the process is rank 0 of 1.
 * Strings are UTF-8 and end in a NUL, which the size of a buffer counts. Keys and names hold no blank.
 */
#ifndef PMI2_H_INCLUDED
#define PMI2_H_INCLUDED

#ifdef __cplusplus
extern "C" {
#endif

#define PMI2_FAIL (-1)
#define PMI2_SUCCESS 0
#define PMI2_ERR_INIT 1
#define PMI2_ERR_NOMEM 2
#define PMI2_ERR_INVALID_ARG 3
#define PMI2_ERR_INVALID_KEY 4
#define PMI2_ERR_INVALID_KEY_LENGTH 5
#define PMI2_ERR_INVALID_VAL 6
#define PMI2_ERR_INVALID_VAL_LENGTH 7
#define PMI2_ERR_INVALID_LENGTH 8
#define PMI2_ERR_INVALID_NUM_ARGS 9
#define PMI2_ERR_INVALID_ARGS 10
#define PMI2_ERR_INVALID_NUM_PARSED 11
#define PMI2_ERR_INVALID_KEYVALP 12
#define PMI2_ERR_INVALID_SIZE 13
#define PMI2_ERR_OTHER 14

#define PMI2_MAX_KEYLEN 64
#define PMI2_MAX_VALLEN 1024
#define PMI2_MAX_ATTRVALUE 1024
#define PMI2_ID_NULL (-1)

/* The library never looks inside these. */
struct MPID_Info;
struct PMI2_Connect_comm;

/* Any of the pointers may be NULL. */
int PMI2_Init(int *spawned, int *size, int *rank, int *appnum);
/* Returns 1 or 0. */
int PMI2_Initialized(void);
int PMI2_Finalize(void);
/* Prints the message and exits with code 1. Unless whole_job is 0, the other processes are ended too. */
int PMI2_Abort(int whole_job, const char message[]);

int PMI2_Job_GetId(char id[], int size);
int PMI2_Job_GetRank(int *rank);

/* What one process puts, all can get after the next fence. Only this job's keys can be read, so job and source are not
 * used. A value that does not fit is cut, and *length is then minus its length. */
int PMI2_KVS_Put(const char key[], const char value[]);
int PMI2_KVS_Fence(void);
int PMI2_KVS_Get(const char *job, int source, const char key[], char value[], int size, int *length);

/* The number of processes on this node. */
int PMI2_Info_GetSize(int *size);
/* A node attribute is seen at once, and only on this node. Its name has at most 56 bytes. */
int PMI2_Info_PutNodeAttr(const char name[], const char value[]);
int PMI2_Info_GetNodeAttr(const char name[], char value[], int size, int *found, int wait);
/* The job's attributes are PMI_process_mapping and universeSize. */
int PMI2_Info_GetJobAttr(const char name[], char value[], int size, int *found);

int PMI2_Nameserv_publish(const char service[], const struct MPID_Info *info, const char port[]);
int PMI2_Nameserv_lookup(const char service[], const struct MPID_Info *info, char port[], int size);
int PMI2_Nameserv_unpublish(const char service[], const struct MPID_Info *info);

/* The rest returns PMI2_FAIL. */
int PMI2_Info_GetNodeAttrIntArray(const char name[], int array[], int size, int *length, int *found);
int PMI2_Info_GetJobAttrIntArray(const char name[], int array[], int size, int *length, int *found);
int PMI2_Job_Spawn(int count, const char *commands[], int argcs[], const char **argvs[], const int max_processes[],
                   const int info_sizes[], const struct MPID_Info *infos[], int preput_size,
                   const struct MPID_Info *preput[], char id[], int id_size, int errors[]);
int PMI2_Job_Connect(const char id[], struct PMI2_Connect_comm *connection);
int PMI2_Job_Disconnect(const char id[]);

#ifdef __cplusplus
}
#endif

#endif
