"""The ``emurun`` and ``emu`` commands."""
