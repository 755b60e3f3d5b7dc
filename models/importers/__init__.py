"""Heads and weights that other tools wrote or that were published."""
