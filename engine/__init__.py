"""The runtime: slide, grid, tiles, features, heads, result, writers. Never imports torch."""
