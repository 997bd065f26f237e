"""The runtime: devices, contexts, streams, events, notifies and memory."""

from emu.acl import python

python.export("rt", globals())
