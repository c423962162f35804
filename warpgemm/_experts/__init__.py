"""Grouped products and mixtures of experts."""
