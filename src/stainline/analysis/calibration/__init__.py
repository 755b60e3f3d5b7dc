"""A threshold for one site and scanner, from its known positives."""
