/* "dead": a pointer is used after its device was reset. Otherwise: each round leaves its clean-up to the reset. */
#include "check.h"

int main(int argc, char **argv)
{
    int value = 7, *device, *pinned;
    aclrtNotify notify;
    aclrtEvent event;
    OK(aclInit(NULL));
    for (int round = 0; round < 4; round++) {
        OK(aclrtSetDevice(0));
        OK(aclrtMalloc((void **)&device, 600 << 10, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclrtMemcpy(device, 4, &value, 4, ACL_MEMCPY_HOST_TO_DEVICE));
        for (int at = 0; at < 300; at++)
            OK(aclrtCreateNotify(&notify, ACL_NOTIFY_DEFAULT));
        OK(aclrtCreateEvent(&event));
        OK(aclrtMallocHost((void **)&pinned, 4));
        OK(aclrtResetDevice(0)); // reset
        *pinned = value;
        OK(aclrtFreeHost(pinned));
    }
    if (IS("dead")) {
        OK(aclrtSetDevice(0));
        OK(aclrtMemcpy(&value, 4, device, 4, ACL_MEMCPY_DEVICE_TO_HOST)); // use
    }
    OK(aclrtDestroyEvent(event));
    OK(aclrtFree(device));
    OK(aclFinalize());
    return 0;
}
