"""The `agreement` command: how well repeated scans of the same slides agree."""
