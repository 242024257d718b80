"""Kernels for Gram matrices, Hessians and leverages."""
