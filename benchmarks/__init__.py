"""Run each from the top of the repository, as in `python -m benchmarks.accuracy.panel`."""
