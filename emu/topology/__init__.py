"""Chips, servers and rank tables."""
