"""Hang diagnosis: watching a job, proving that waits cannot end, and saying who is at fault."""
