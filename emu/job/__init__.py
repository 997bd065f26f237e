"""A job: its members, the evidence they keep in shared memory, and the one function in which they block."""
