"""A folder to put on ``sys.path``, so that ``import acl`` works."""
