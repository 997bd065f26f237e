/* What only hccl-emu has.
 *
 * emuLaunchKernel runs a host function in a kernel's place. It copies the argsSize bytes at args, and passes that copy
 * to the function when the stream gets there. The function can dereference device pointers. --check takes it to read
 * and write exactly the ranges that are given. emuLaunchKernelWithAttrs also takes launch attributes, of which the
 * timeouts have an effect.
 *
 * emuHappensBefore and emuHappensAfter tell --check of order that is made outside the emulator, as by MPI_Barrier.
 */
#pragma once
#include "acl/acl_rt.h"

typedef void (*emuKernel)(void *args);
typedef struct { const void *addr; size_t size; } emuRange;

#ifdef __cplusplus
extern "C" {
#endif
aclError emuLaunchKernel(aclrtStream stream, const char *name, emuKernel kernel, const void *args, size_t argsSize, const emuRange *reads, size_t readCount, const emuRange *writes, size_t writeCount);
aclError emuLaunchKernelWithAttrs(aclrtStream stream, const char *name, emuKernel kernel, const void *args, size_t argsSize, const emuRange *reads, size_t readCount, const emuRange *writes, size_t writeCount, const aclrtLaunchKernelAttr *attrs, size_t attrCount);
aclError emuHappensBefore(const char *tag);
aclError emuHappensAfter(const char *tag);
#ifdef __cplusplus
}
#endif
