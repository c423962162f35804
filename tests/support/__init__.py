"""What the tests share: references in float64, small models, and runners for single kernels."""
