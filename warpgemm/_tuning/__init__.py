"""Measures a GPU, for `python -m warpgemm tune` and for the benchmarks that fit the built-in rates."""
