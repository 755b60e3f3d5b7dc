"""Execution of the bundle's encoder and heads, and pooling of their outputs."""
