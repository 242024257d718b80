"""Iterative solvers. Each is a generator of steps, and its caller decides when to stop."""
