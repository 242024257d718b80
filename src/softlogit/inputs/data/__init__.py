"""Validation of X, y, weights and offsets as arrays."""
