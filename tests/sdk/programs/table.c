/* An AllReduce among processes that know only a rank table and their own rank. */
#include "check.h"

int main(int argc, char **argv)
{
    int rank = atoi(argc > 2 ? argv[2] : getenv("RANK_ID")), value = rank + 1;
    aclrtStream stream;
    HcclComm comm;
    void *memory;
    OK(aclrtSetDevice(rank));
    OK(HcclCommInitClusterInfo(argv[1], rank, &comm));
    OK(aclrtCreateStream(&stream));
    OK(aclrtMalloc(&memory, 4, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtMemcpy(memory, 4, &value, 4, ACL_MEMCPY_DEFAULT));
    OK(HcclAllReduce(memory, memory, 1, HCCL_DATA_TYPE_INT32, HCCL_REDUCE_SUM, comm, stream));
    OK(aclrtMemcpyAsync(&value, 4, memory, 4, ACL_MEMCPY_DEFAULT, stream));
    OK(HcclCommDestroy(comm));
    printf("%d\n", value);
    return 0;
}
