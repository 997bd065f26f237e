/* hccl-emu: the ACL runtime. */
#pragma once
#include "acl/acl_rt.h"
