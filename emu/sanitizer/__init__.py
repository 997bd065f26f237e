"""``--check``: races, use after free and leaks, found in the ranks' sync traces."""
