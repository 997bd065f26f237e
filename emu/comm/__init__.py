"""A communicator's members, how they meet, and its buffer and links."""
