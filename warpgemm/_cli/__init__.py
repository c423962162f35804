"""`python -m warpgemm`: the demo, and the information for a bug report."""
