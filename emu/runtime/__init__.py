"""Devices, and a process's life as a rank."""
