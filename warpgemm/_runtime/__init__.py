"""The compiled library, the modes, and what PyTorch's tools must be told about our ops."""
