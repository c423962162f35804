"""Sparse and quantized weights, and the layers that hold them."""
