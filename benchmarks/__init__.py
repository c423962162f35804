"""Times warpgemm beside PyTorch on a GPU: `python -m benchmarks --help`."""
