// An AllReduce with a thread for each device, in the vendor's API alone.
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "acl/acl.h"
#include "hccl/hccl.h"

#define CHECK(call)                                                      \
    do {                                                                 \
        if (int code = (call)) {                                         \
            std::fprintf(stderr, "%s returned %d\n", #call, code);       \
            std::exit(1);                                                \
        }                                                                \
    } while (0)

static void Run(uint32_t rank, uint32_t size, const HcclRootInfo *root, float *result)
{
    HcclComm comm;
    aclrtStream stream;
    void *buffer;
    float value = rank + 1.0f;
    CHECK(aclrtSetDevice(rank));
    CHECK(HcclCommInitRootInfo(size, root, rank, &comm));
    CHECK(aclrtCreateStream(&stream));
    CHECK(aclrtMalloc(&buffer, sizeof value, ACL_MEM_MALLOC_HUGE_FIRST));
    CHECK(aclrtMemcpy(buffer, sizeof value, &value, sizeof value, ACL_MEMCPY_HOST_TO_DEVICE));
    CHECK(HcclAllReduce(buffer, buffer, 1, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm, stream));
    CHECK(aclrtSynchronizeStream(stream));
    CHECK(aclrtMemcpy(result, sizeof value, buffer, sizeof value, ACL_MEMCPY_DEVICE_TO_HOST));
    CHECK(HcclCommDestroy(comm));
    CHECK(aclrtFree(buffer));
    CHECK(aclrtDestroyStream(stream));
    CHECK(aclrtResetDevice(rank));
}

int main()
{
    uint32_t size;
    HcclRootInfo root;
    CHECK(aclInit(nullptr));
    CHECK(aclrtGetDeviceCount(&size));
    CHECK(aclrtSetDevice(0));
    CHECK(HcclGetRootInfo(&root));
    std::vector<float> results(size);
    std::vector<std::thread> threads;
    for (uint32_t rank = 0; rank < size; rank++)
        threads.emplace_back(Run, rank, size, &root, &results[rank]);
    for (auto &thread : threads)
        thread.join();
    for (uint32_t rank = 0; rank < size; rank++)
        std::printf("device %u has %g\n", rank, results[rank]);
    CHECK(aclFinalize());
}
