"""Kernels for the vector operations in one solver step."""
