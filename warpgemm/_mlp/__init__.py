"""Feed-forward blocks: the fused functions, their modules, and blocks built from existing layers."""
