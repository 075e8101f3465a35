"""`forget` and its purge."""
