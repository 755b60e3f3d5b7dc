"""The `mspath` command: the MSPath score, alone and combined with a model's calls."""
