"""Feature extraction from an input's tiles, and the `.h5` files that store features."""
