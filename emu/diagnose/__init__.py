"""Snapshots in, findings out, and their rendering. Nothing here touches a process or shared memory."""
