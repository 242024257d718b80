"""Threads, memory, SIMD dispatch and views of matrices."""
