"""The `evaluate` and `compare` commands."""
