/* HCOMM's structs and pointers, on two ranks. The offsets are the vendor's. */
#include <pthread.h>

#include "check.h"
#include "hcomm_primitives.h"

typedef HcommBatchTransferDesc Desc;
_Static_assert(sizeof(Desc) == 64 && offsetof(Desc, transferInfo.reduce.reduceOp) == 32, "");
_Static_assert(offsetof(Desc, transferInfo.reduce.dataType) == 36, "");
_Static_assert(offsetof(Desc, transferInfo.writeReduceWithNotify.notifyIdx) == 40, "");
_Static_assert(sizeof(EndpointDesc) == 160 && sizeof(HcclChannelDesc) == 496, "");

static char *request, *response;

/* The host's side of the mailbox, with plain loads and stores. */
static void *serve(void *unused)
{
    while (!__atomic_load_n(request, __ATOMIC_ACQUIRE))
        usleep(100);
    OK(strcmp(request + 1, "greet"));
    memcpy(response + 257, request + 257, 4);
    response[265] = request[273] + request[265];
    __atomic_store_n(response, 1, __ATOMIC_RELEASE);
    return unused;
}

int main(int argc, char **argv)
{
    int rank = atoi(getenv("RANK_ID")), values[8], *own, *peer, *through_window;
    ThreadHandle threads[2];
    HcclMemHandle registered;
    HcclCommSymWindow window, found;
    HcclChannelDesc desc;
    ChannelHandle channel, again;
    CommMem *remote;
    HcclComm comm;
    uint32_t count, sent, answered;
    uint64_t size;
    size_t offset;
    pthread_t server;
    char **tags, answer;
    void *context, *same;

    OK(aclrtSetDevice(rank));
    OK(HcclCommInitClusterInfo(argv[argc - 1], rank, &comm));
    OK(aclrtMalloc((void **)&own, sizeof values, ACL_MEM_MALLOC_HUGE_FIRST));
    for (int at = 0; at < 8; at++)
        values[at] = 10 * rank + at;
    OK(aclrtMemcpy(own, sizeof values, values, sizeof values, ACL_MEMCPY_DEFAULT));
    CommMem memory = {COMM_MEM_TYPE_DEVICE, own, sizeof values};
    OK(HcclCommMemReg(comm, "values", &memory, &registered));
    EXPECT(HCCL_E_PARA, HcclCommMemReg(comm, "values", &memory, &same));
    OK(HcclChannelDescInit(&desc, 1));
    desc.remoteRank = 1 - rank;
    desc.channelProtocol = COMM_PROTOCOL_HCCS;
    desc.notifyNum = 3;
    desc.memHandles = &registered;
    desc.memHandleNum = 1;
    OK(HcclChannelAcquire(comm, COMM_ENGINE_CPU_TS, &desc, 1, &channel));
    OK(HcclChannelAcquire(comm, COMM_ENGINE_CPU_TS, &desc, 1, &again));
    EXPECT(channel, again);
    OK(HcclChannelGetRemoteMems(comm, channel, &count, &remote, &tags));
    EXPECT(1, count == 2 && !strcmp(tags[1], "values") && remote[1].size == sizeof values);
    peer = remote[1].addr;
    OK(HcclThreadAcquire(comm, COMM_ENGINE_CPU_TS, 2, 1, threads));

    HcommReduceOp max = HCOMM_REDUCE_MAX, sum = HCOMM_REDUCE_SUM;
    Desc all[] = {
        {HCOMM_TRANSFER_TYPE_WRITE, {0}, {.write = {4, peer + 1, own}}},
        {HCOMM_TRANSFER_TYPE_WRITE_REDUCE, {0}, {.reduce = {1, peer + 2, own, max, HCOMM_DATA_TYPE_INT32}}},
        {HCOMM_TRANSFER_TYPE_WRITE_WITH_NOTIFY, {0}, {.writeWithNotify = {4, peer + 3, own, 0}}},
        {HCOMM_TRANSFER_TYPE_WRITE_REDUCE_WITH_NOTIFY, {0},
         {.writeReduceWithNotify = {1, peer + 4, own, sum, HCOMM_DATA_TYPE_INT32, 1}}},
        {HCOMM_TRANSFER_TYPE_READ, {0}, {.read = {4, own + 5, peer}}},
        {HCOMM_TRANSFER_TYPE_READ_REDUCE, {0}, {.reduce = {1, own + 6, peer, sum, HCOMM_DATA_TYPE_INT32}}},
        {HCOMM_TRANSFER_TYPE_NOTIFY_RECORD, {0}, {.notifyRecord = {2}}},
        {HCOMM_TRANSFER_TYPE_NOTIFY_WAIT, {0}, {.notifyWait = {0, 60}}},
        {HCOMM_TRANSFER_TYPE_NOTIFY_WAIT_WITH_DEFAULT_TIMEOUT, {0}, {.notifyWait = {1, 0}}},
    };
    EXPECT(HCCL_E_PARA, HcommBatchTransferOnThread(threads[0], channel, all, 0));
    OK(HcommBatchModeStart(NULL));
    OK(HcommBatchTransferOnThread(threads[0], channel, all, 9));
    OK(HcommThreadNotifyRecordOnThread(threads[0], threads[1], 0));
    OK(HcommThreadNotifyWaitOnThread(threads[1], 0, 0));
    OK(HcommBatchModeEnd(NULL));
    OK(HcommChannelNotifyWait(channel, 2, 0));
    OK(HcommThreadJoin(threads[1], 60));
    OK(aclrtMemcpy(values, sizeof values, own, sizeof values, ACL_MEMCPY_DEFAULT));
    const int wanted[2][8] = {{0, 10, 10, 10, 14, 10, 16, 7}, {10, 0, 12, 0, 14, 0, 16, 17}};
    OK(memcmp(values, wanted[rank], sizeof values));

    OK(HcclCommSymWinRegister(comm, own, sizeof values, &window, 1));
    OK(HcclCommSymWinGet(comm, own + 7, 4, &found, &offset));
    EXPECT(1, found == window && offset == 28);
    OK(HcclSymWinGetPeerPointer(window, offset, 1 - rank, (void **)&through_window));
    OK(aclrtMemcpy(values, 4, through_window, 4, ACL_MEMCPY_DEFAULT));
    EXPECT(17 - 10 * rank, values[0]);
    OK(HcclCommSymWinDeregister(window));

    EXPECT(1, HcclEngineCtxGet(comm, "state", COMM_ENGINE_CPU_TS, &context, &size) != HCCL_SUCCESS);
    OK(HcclEngineCtxCreate(comm, "state", COMM_ENGINE_CPU_TS, 1024, &context));
    OK(HcclEngineCtxGet(comm, "state", COMM_ENGINE_CPU_TS, &same, &size));
    EXPECT(1, context == same && size == 1024);
    request = memset(context, 0, 1024), response = request + 512;
    OK(pthread_create(&server, NULL, serve, NULL));
    OK(HcommSendRequest((uintptr_t)request, "greet", "ab", 2, &sent));
    OK(HcommWaitResponse((uintptr_t)response, &answer, 1, &answered));
    EXPECT(1, answer == 'c' && sent == answered && !*response);
    OK(pthread_join(server, NULL));

    EXPECT(HCCL_E_PARA, HcommSetNotifyWaitTimeOut(-1));
    OK(HcclCommDestroy(comm));
    EXPECT(HCCL_E_PARA, HcommThreadSynchronize(threads[0]));
    puts("done");
    return 0;
}
