"""Signals between streams: the notify pool, and events."""
