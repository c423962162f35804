"""Loads the checkpoints of transformers models, dense or quantized, onto our layers."""
