/* hccl-emu: ACL's basic types and error codes. */
#pragma once
#include "acl/acl_base_rt.h"
