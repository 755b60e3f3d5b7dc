"""Generated slides, bags and bundles, for benchmarks and tests."""
