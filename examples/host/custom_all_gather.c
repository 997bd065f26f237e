/* An all-gather on HCOMM channels: emurun --rank-table TABLE ./custom_all_gather [no-wait]
 *
 * Each rank puts its block in its own buffer, and reads the others' from theirs. "no-wait" has it read too early.
 */
#include <stdio.h>
#include <stdlib.h>

#include "hccl/hccl.h"
#include "hcomm_primitives.h"

#define CHECK(call) do { if (call) { fprintf(stderr, "%s\n", aclGetRecentErrMsg()); exit(1); } } while (0)

enum { ACK, DATA_SIGNAL, COUNT = 4, BYTES = COUNT * sizeof(int), MAX_RANKS = 64 };

int main(int argc, char **argv)
{
    uint32_t rank = atoi(getenv("RANK_ID")), size, peers = 0;
    int values[MAX_RANKS * COUNT], waits = argc < 2 || strcmp(argv[1], "no-wait");
    HcclChannelDesc descs[MAX_RANKS];
    ChannelHandle channels[MAX_RANKS];
    void *recv, *buffer, *remote;
    ThreadHandle thread;
    aclrtStream stream;
    uint64_t room;
    HcclComm comm;

    CHECK(aclrtSetDevice(atoi(getenv("ASCEND_DEVICE_ID"))));
    CHECK(HcclCommInitClusterInfo(getenv("RANK_TABLE_FILE"), rank, &comm));
    CHECK(HcclGetRankSize(comm, &size));
    CHECK(aclrtCreateStream(&stream));
    CHECK(HcclThreadAcquireWithStream(comm, COMM_ENGINE_CPU_TS, stream, 0, &thread));
    CHECK(HcclChannelDescInit(descs, size - 1));
    for (uint32_t peer = 0; peer < size; peer++) {
        if (peer != rank) {
            descs[peers].remoteRank = peer;
            descs[peers].channelProtocol = COMM_PROTOCOL_HCCS;
            descs[peers++].notifyNum = 2;
        }
    }
    CHECK(HcclChannelAcquire(comm, COMM_ENGINE_CPU_TS, descs, peers, channels));
    CHECK(HcclGetHcclBuffer(comm, &buffer, &room));
    CHECK(aclrtMalloc(&recv, size * BYTES, ACL_MEM_MALLOC_HUGE_FIRST));

    char *own = (char *)recv + rank * BYTES;
    for (uint32_t at = 0; at < COUNT; at++)
        values[at] = rank * COUNT + at;
    CHECK(aclrtMemcpy(own, BYTES, values, BYTES, ACL_MEMCPY_HOST_TO_DEVICE));
    CHECK(HcommLocalCopyOnThread(thread, buffer, own, BYTES));
    for (uint32_t at = 0; waits && at < peers; at++)
        CHECK(HcommChannelNotifyRecordOnThread(thread, channels[at], ACK));
    for (uint32_t at = 0; at < peers; at++) {
        CHECK(HcclChannelGetHcclBuffer(comm, channels[at], &remote, &room));
        if (waits)
            CHECK(HcommChannelNotifyWaitOnThreadWithDefaultTimeout(thread, channels[at], ACK));
        CHECK(HcommReadOnThread(thread, channels[at], (char *)recv + descs[at].remoteRank * BYTES, remote, BYTES));
        CHECK(HcommChannelNotifyRecordOnThread(thread, channels[at], DATA_SIGNAL));
    }
    for (uint32_t at = 0; at < peers; at++) /* until all have read the buffer */
        CHECK(HcommChannelNotifyWaitOnThreadWithDefaultTimeout(thread, channels[at], DATA_SIGNAL));
    CHECK(aclrtSynchronizeStream(stream));

    CHECK(aclrtMemcpy(values, sizeof values, recv, size * BYTES, ACL_MEMCPY_DEVICE_TO_HOST));
    for (uint32_t at = 0; at < size * COUNT; at++)
        printf("%d%c", values[at], at + 1 < size * COUNT ? ' ' : '\n');
    CHECK(HcclCommDestroy(comm));
    return 0;
}
