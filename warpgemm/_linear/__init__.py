"""One product with its epilogue: `linear`, `gemm`, `explain` and their modules."""
