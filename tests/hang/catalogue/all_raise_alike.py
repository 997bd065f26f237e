"""All ranks fail the same assertion."""

from ring import BUG, rank

assert not BUG, rank  # HERE
