"""Communicators, their operations, and the algorithms that carry those out."""
