"""Kernels that scan, summarize and encode X."""
