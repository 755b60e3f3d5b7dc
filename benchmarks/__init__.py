"""Benchmarks of parity and speed, their baselines, and synthetic inputs."""
