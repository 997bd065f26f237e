"""A job's identity, membership, settings and keys."""
