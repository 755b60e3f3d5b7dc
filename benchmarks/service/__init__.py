"""Benchmarks that run `stainline serve` as a process on loopback."""
