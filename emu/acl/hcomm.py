"""HCOMM by handles and addresses. ``emu.hcomm`` has the same with objects."""

from emu.acl import python

python.export("hcomm", globals())
