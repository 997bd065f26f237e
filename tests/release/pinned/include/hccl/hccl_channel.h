/* hccl-emu: channels. */
#pragma once
#include "hccl/hccl_types.h"
#include "hcomm_res_defs.h"

#define HCCL_CHANNEL_MAGIC_WORD 0x0F0F0F0FU
#define HCCL_CHANNEL_VERSION 1U

typedef void *HcclMemHandle;
typedef struct {
    CommAbiHeader header;
    uint32_t remoteRank;
    CommProtocol channelProtocol;
    EndpointDesc localEndpoint, remoteEndpoint;
    uint32_t notifyNum;
    HcclMemHandle *memHandles;
    uint32_t memHandleNum;
    union {
        uint8_t raws[128];
        struct { uint32_t queueNum, retryCnt, retryInterval; uint8_t tc, sl; } roceAttr;
        struct { uint8_t pathMode; } ubMemAttr;
    };
} HcclChannelDesc;

static inline HcclResult HcclChannelDescInit(HcclChannelDesc *descs, uint32_t count)
{
    const CommAbiHeader header = {HCCL_CHANNEL_VERSION, HCCL_CHANNEL_MAGIC_WORD, sizeof *descs, 0};
    if (count && !descs)
        return HCCL_E_PTR;
    while (count--) {
        memset(&descs[count], 0xFF, sizeof *descs);
        descs[count].header = header;
        descs[count].notifyNum = descs[count].memHandleNum = 0;
        descs[count].memHandles = NULL;
    }
    return HCCL_SUCCESS;
}

#ifdef __cplusplus
extern "C" {
#endif
HcclResult HcclChannelAcquire(HcclComm comm, CommEngine engine, const HcclChannelDesc *channelDescs, uint32_t channelNum, ChannelHandle *channels);
HcclResult HcclChannelGetHcclBuffer(HcclComm comm, ChannelHandle channel, void **buffer, uint64_t *size);
HcclResult HcclChannelGetRemoteMems(HcclComm comm, ChannelHandle channel, uint32_t *memNum, CommMem **remoteMems, char ***memTags);
#ifdef __cplusplus
}
#endif
