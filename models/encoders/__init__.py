"""Tile encoders in PyTorch, and their checkpoints."""
