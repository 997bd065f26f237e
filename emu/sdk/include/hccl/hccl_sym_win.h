/* hccl-emu: symmetric windows. */
#pragma once
#include "acl/acl_rt.h"
#include "hccl/hccl_types.h"
