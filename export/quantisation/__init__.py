"""Conversion of the float32 encoder graph to 16-bit and 8-bit graphs."""
