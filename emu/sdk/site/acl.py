"""pyACL, as hccl-emu has it."""

import sys

import emu.acl

for name in list(sys.modules):
    if f"{name}.".startswith(f"{emu.acl.__name__}."):
        sys.modules[name.removeprefix("emu.")] = sys.modules[name]
