"""Streams: a task list, and the worker thread that drains it."""
