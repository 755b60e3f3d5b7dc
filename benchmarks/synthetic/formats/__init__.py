"""Writers for each slide format, for the benchmarks and the tests."""
