"""The vendor's calls, with return codes, as pyACL has them. ``emu sdk`` makes this importable as ``acl``."""

from emu.acl import emu, hccl, hcomm, python, rt, util

__all__ = ["emu", "hccl", "hcomm", "rt", "util"]
python.export("", globals())
