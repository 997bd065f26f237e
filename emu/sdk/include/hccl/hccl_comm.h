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
