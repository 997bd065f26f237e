/* hccl-emu: collectives, send and receive. */
#pragma once
#include "hccl/hccl_comm.h"
