"""Data, models, timing and result files that several benchmarks share."""
