"""Communicators and collectives."""

from emu.acl import python

python.export("hccl", globals())
