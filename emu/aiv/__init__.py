"""Vector-core kernels: blocks that run concurrently, and signal each other through flags in device memory."""

from emu.aiv.arguments import AlgArgs, ExtraArgs, OpArgs, ResourceArgs, TopoArgs
from emu.aiv.core import Core
from emu.aiv.workspace import Workspace

__all__ = ["AlgArgs", "Core", "ExtraArgs", "OpArgs", "ResourceArgs", "TopoArgs", "Workspace"]
