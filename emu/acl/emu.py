"""What only the emulator has: host functions as kernels, and order declared to ``--check``."""

from emu.acl import python

python.export("emu", globals())
