"""`python -m warpgemm`: the demo, `info` and `tune`, with the timing that the benchmarks also use."""
