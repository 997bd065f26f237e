/* Two devices, a thread each. Structs, inline initializers and a function pointer all cross into the libraries. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "acl/acl.h"
#include "hccl/hccl.h"
#include "hccl_emu.h"
#include "hcomm_primitives.h"

#define MUST(call) must(call, #call)

static HcclRootInfo root;
static float results[2];
static char names[2][COMM_NAME_MAX_LENGTH];

static void must(int code, const char *call)
{
    if (code) {
        fprintf(stderr, "%s returned %d: %s\n", call, code, aclGetRecentErrMsg());
        exit(1);
    }
}

static void times_ten(void *args)
{
    **(float **)args *= 10;
}

static void *run_rank(void *argument)
{
    uint32_t rank = (uintptr_t)argument;
    float value = rank + 1;
    void *mine, *sum, *theirs, *result;
    HcclComm comm;
    HcclCommConfig config;
    aclrtStream stream;
    ThreadHandle thread;

    MUST(aclrtSetDevice(rank));
    MUST(aclrtCreateStream(&stream));
    MUST(aclrtMalloc(&mine, sizeof value, ACL_MEM_MALLOC_HUGE_FIRST));
    MUST(aclrtMalloc(&sum, sizeof value, ACL_MEM_MALLOC_HUGE_FIRST));
    MUST(aclrtMalloc(&theirs, sizeof value, ACL_MEM_MALLOC_HUGE_FIRST));
    MUST(aclrtMalloc(&result, sizeof value, ACL_MEM_MALLOC_HUGE_FIRST));
    MUST(aclrtMemcpy(mine, sizeof value, &value, sizeof value, ACL_MEMCPY_HOST_TO_DEVICE));
    HcclCommConfigInit(&config);
    strcpy(config.hcclCommName, "pair");
    MUST(HcclCommInitRootInfoConfig(2, &root, rank, &config, &comm));
    MUST(HcclGetCommName(comm, names[rank]));

    HcclSendRecvItem swap[] = {
        {HCCL_SEND, mine, 1, HCCL_DATA_TYPE_FP32, 1 - rank},
        {HCCL_RECV, theirs, 1, HCCL_DATA_TYPE_FP32, 1 - rank},
    };
    emuRange range = {sum, sizeof value};
    MUST(HcclAllReduce(mine, sum, 1, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm, stream));
    MUST(emuLaunchKernel(stream, "times_ten", times_ten, &sum, sizeof sum, &range, 1, &range, 1));
    MUST(HcclBatchSendRecv(swap, 2, comm, stream));
    MUST(HcclThreadAcquireWithStream(comm, COMM_ENGINE_CPU_TS, stream, 0, &thread));
    MUST(HcommLocalCopyOnThread(thread, result, sum, sizeof value));
    MUST(HcommLocalReduceOnThread(thread, result, theirs, 1, HCOMM_DATA_TYPE_FP32, HCOMM_REDUCE_SUM));
    MUST(aclrtSynchronizeStream(stream));
    MUST(aclrtMemcpy(&results[rank], sizeof value, result, sizeof value, ACL_MEMCPY_DEVICE_TO_HOST));
    MUST(HcclCommDestroy(comm));
    return NULL;
}

int main(void)
{
    pthread_t threads[2];
    MUST(aclInit(NULL));
    MUST(aclrtSetDevice(0));
    MUST(HcclGetRootInfo(&root));
    for (uintptr_t rank = 0; rank < 2; rank++)
        pthread_create(&threads[rank], NULL, run_rank, (void *)rank);
    for (int rank = 0; rank < 2; rank++) {
        pthread_join(threads[rank], NULL);
        printf("%s %g\n", names[rank], results[rank]);
    }
    MUST(aclFinalize());
}
