"""Calls that a program can be built with, but that fail and say so."""

from emu.acl.declarations import hccl_comm, rt

rt.refuse(
    "device code cannot run; emuLaunchKernel runs a host function in its place",
    "aclError aclrtBinaryLoadFromFile(const char *binPath, aclrtBinaryLoadOptions *options, aclrtBinHandle *binHandle)",
    "aclError aclrtBinaryGetFunction(aclrtBinHandle binHandle, const char *kernelName, aclrtFuncHandle *funcHandle)",
    "aclError aclrtBinaryUnLoad(aclrtBinHandle binHandle)",
    """aclError aclrtLaunchKernel(aclrtFuncHandle funcHandle, uint32_t numBlocks, const void *argsData, size_t argsSize,
    aclrtStream stream)""",
    """aclError aclrtLaunchKernelV2(aclrtFuncHandle funcHandle, uint32_t numBlocks, const void *argsData,
    size_t argsSize, aclrtLaunchKernelCfg *cfg, aclrtStream stream)""",
    """aclError aclrtLaunchKernelWithConfig(aclrtFuncHandle funcHandle, uint32_t numBlocks, aclrtStream stream,
    aclrtLaunchKernelCfg *cfg, aclrtArgsHandle argsHandle, void *reserve)""",
    "aclError aclrtKernelArgsInit(aclrtFuncHandle funcHandle, aclrtArgsHandle *argsHandle)",
    """aclError aclrtKernelArgsAppend(aclrtArgsHandle argsHandle, void *param, size_t paramSize,
    aclrtParamHandle *paramHandle)""",
    "aclError aclrtKernelArgsFinalize(aclrtArgsHandle argsHandle)",
)
rt.refuse(
    "there is no virtual memory management",
    "aclError aclrtReserveMemAddress(void **virPtr, size_t size, size_t alignment, void *expectPtr, uint64_t flags)",
    "aclError aclrtReleaseMemAddress(void *virPtr)",
    "aclError aclrtMapMem(void *virPtr, size_t size, size_t offset, aclrtDrvMemHandle handle, uint64_t flags)",
    "aclError aclrtUnmapMem(void *virPtr)",
    "aclError aclrtFreePhysical(aclrtDrvMemHandle handle)",
)
rt.refuse(
    "streams cannot be captured into a model",
    "aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode)",
    "aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI *modelRI)",
    "aclError aclmdlRIExecuteAsync(aclmdlRI modelRI, aclrtStream stream)",
    "aclError aclmdlRIDestroy(aclmdlRI modelRI)",
)
rt.refuse(
    "there are no hardware faults",
    "aclError aclrtRepairError(int32_t deviceId, const aclrtErrorInfo *errorInfo)",
    "aclError aclrtDeviceTaskAbort(int32_t deviceId, uint32_t timeout)",
)
hccl_comm.refuse(
    "a communicator cannot be suspended or repaired",
    "HcclResult HcclCommSuspend(HcclComm comm)",
    "HcclResult HcclCommResume(HcclComm comm)",
    "HcclResult HcclCommWorkingDevNicSet(HcclComm comm, uint32_t *ranks, bool *useBackup, uint32_t nRanks)",
)
hccl_comm.refuse(
    "there is no virtual memory management",
    "HcclResult HcclCommSetMemoryRange(HcclComm comm, void *baseVirPtr, size_t size, size_t alignment, uint64_t flags)",
    "HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void *baseVirPtr)",
    """HcclResult HcclCommActivateCommMemory(HcclComm comm, void *virPtr, size_t size, size_t offset,
    aclrtDrvMemHandle handle, uint64_t flags)""",
    "HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void *virPtr)",
)
