"""Findings, and their text, HTML, JSON and trace. Nothing here touches a process or shared memory."""
