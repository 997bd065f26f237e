/* hccl-emu: HCOMM's data plane. */
#pragma once
#include "acl/acl_rt.h"
#include "hcomm_res_defs.h"

#define HCOMM_TIMEOUT_FLOAT_TYPE 1

typedef enum {
    HCOMM_REDUCE_SUM, HCOMM_REDUCE_PROD, HCOMM_REDUCE_MAX, HCOMM_REDUCE_MIN, HCOMM_REDUCE_RESERVED = 255
} HcommReduceOp;

typedef enum {
    HCOMM_DATA_TYPE_INT8, HCOMM_DATA_TYPE_INT16, HCOMM_DATA_TYPE_INT32, HCOMM_DATA_TYPE_FP16, HCOMM_DATA_TYPE_FP32,
    HCOMM_DATA_TYPE_INT64, HCOMM_DATA_TYPE_UINT64, HCOMM_DATA_TYPE_UINT8, HCOMM_DATA_TYPE_UINT16,
    HCOMM_DATA_TYPE_UINT32, HCOMM_DATA_TYPE_FP64, HCOMM_DATA_TYPE_BFP16, HCOMM_DATA_TYPE_INT128,
    HCOMM_DATA_TYPE_HIF8 = 14, HCOMM_DATA_TYPE_FP8E4M3, HCOMM_DATA_TYPE_FP8E5M2, HCOMM_DATA_TYPE_FP8E8M0,
    HCOMM_DATA_TYPE_RESERVED = 255
} HcommDataType;

/* The last two are only in HCCL's private copy of this enum, which gives them no layout. */
typedef enum {
    HCOMM_TRANSFER_TYPE_INVALID = -1, HCOMM_TRANSFER_TYPE_WRITE, HCOMM_TRANSFER_TYPE_WRITE_REDUCE,
    HCOMM_TRANSFER_TYPE_WRITE_WITH_NOTIFY, HCOMM_TRANSFER_TYPE_WRITE_REDUCE_WITH_NOTIFY, HCOMM_TRANSFER_TYPE_READ,
    HCOMM_TRANSFER_TYPE_READ_REDUCE, HCOMM_TRANSFER_TYPE_NOTIFY_RECORD,
    HCOMM_TRANSFER_TYPE_NOTIFY_WAIT, HCOMM_TRANSFER_TYPE_NOTIFY_WAIT_WITH_DEFAULT_TIMEOUT
} HcommTransferType;

typedef struct {
    HcommTransferType transType;
    uint8_t reserved[4];
    union {
        uint8_t raws[56];
        struct { uint64_t len; void *dst, *src; } write, read;
        struct { uint64_t len; void *dst, *src; uint32_t notifyIdx; } writeWithNotify;
        struct { uint64_t count; void *dst, *src; HcommReduceOp reduceOp; HcommDataType dataType; } reduce;
        struct {
            uint64_t count; void *dst, *src; HcommReduceOp reduceOp; HcommDataType dataType; uint32_t notifyIdx;
        } writeReduceWithNotify;
        struct { uint32_t notifyIdx; } notifyRecord;
        struct { uint32_t notifyIdx, timeOut; } notifyWait;
    } transferInfo;
} HcommBatchTransferDesc;
