/* hccl-emu: communicators. */
#pragma once
#include <string.h>

#include "acl/acl.h"
#include "hccl/hccl_res.h"
#include "hccl/hccl_sym_win.h"

static inline void HcclCommConfigInit(HcclCommConfig *config)
{
    const uint32_t head[] = {sizeof *config, 0, HCCL_COMM_CONFIG_MAGIC_WORD, HCCL_COMM_CONFIG_VERSION};
    if (config) {
        memset(config, 0, sizeof *config);
        memcpy(config->reserved, head, sizeof head);
        config->hcclBufferSize = config->hcclDeterministic = config->hcclRdmaTrafficClass = UINT32_MAX;
        config->hcclRdmaServiceLevel = config->hcclQos = config->hcclChannelSqDepth = UINT32_MAX;
        config->hcclExecTimeOut = HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET;
        config->hcclSymWinMaxMemSizePerRank = HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE;
    }
}

#ifdef __cplusplus
extern "C" {
#endif
HcclResult HcclGroupStart(void);
HcclResult HcclGroupStatusGet(bool *isGroupEnabled);
HcclResult HcclGroupEnd(void);
HcclResult HcclGetRootInfo(HcclRootInfo *rootInfo);
HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank, HcclComm *comm);
HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank, const HcclCommConfig *config, HcclComm *comm);
HcclResult HcclCommInitClusterInfo(const char *clusterInfo, uint32_t rank, HcclComm *comm);
HcclResult HcclCommInitClusterInfoConfig(const char *clusterInfo, uint32_t rank, HcclCommConfig *config, HcclComm *comm);
HcclResult HcclCommInitAll(uint32_t ndev, int32_t *devices, HcclComm *comms);
HcclResult HcclCreateSubCommConfig(HcclComm *comm, uint32_t rankNum, uint32_t *rankIds, uint64_t subCommId, uint32_t subCommRankId, HcclCommConfig *config, HcclComm *subComm);
HcclResult HcclCommDestroy(HcclComm comm);
HcclResult HcclGetRankSize(HcclComm comm, uint32_t *rankSize);
HcclResult HcclGetRankId(HcclComm comm, uint32_t *rank);
HcclResult HcclGetCommName(HcclComm comm, char *commName);
HcclResult HcclCommGetHandleWithName(const char *commName, HcclComm *comm);
HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult *asyncError);
const char *HcclGetErrorString(HcclResult code);
uint32_t HcclGetCommConfigCapability(void);
HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue);
HcclResult HcclGetConfig(HcclConfig config, HcclConfigValue *configValue);
HcclResult HcclBarrier(HcclComm comm, aclrtStream stream);
HcclResult HcclCommSuspend(HcclComm comm); /* refused */
HcclResult HcclCommResume(HcclComm comm); /* refused */
HcclResult HcclCommWorkingDevNicSet(HcclComm comm, uint32_t *ranks, bool *useBackup, uint32_t nRanks); /* refused */
HcclResult HcclCommSetMemoryRange(HcclComm comm, void *baseVirPtr, size_t size, size_t alignment, uint64_t flags); /* refused */
HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void *baseVirPtr); /* refused */
HcclResult HcclCommActivateCommMemory(HcclComm comm, void *virPtr, size_t size, size_t offset, aclrtDrvMemHandle handle, uint64_t flags); /* refused */
HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void *virPtr); /* refused */
#ifdef __cplusplus
}
#endif
