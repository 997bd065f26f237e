"""The vendor's calls, with return codes, as pyACL has them. ``emu sdk`` makes this importable as ``acl``."""

from emu.acl import emu, hccl, python, rt, util

__all__ = ["emu", "hccl", "rt", "util"]
python.export("", globals())
