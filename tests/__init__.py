"""A package, so that the benchmarks can use the zoo."""
