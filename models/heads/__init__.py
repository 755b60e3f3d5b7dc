"""Heads in PyTorch, and the ensembles that a training run stores."""
