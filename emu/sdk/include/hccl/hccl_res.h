/* hccl-emu: a communicator's threads, buffer, registered memory and engine contexts. */
#pragma once
#include "acl/acl_rt.h"
#include "hccl/hccl_channel.h"

#define HCCL_RES_TAG_MAX_LEN 255U
