"""Slide readers, the tile grid and tissue detection."""
