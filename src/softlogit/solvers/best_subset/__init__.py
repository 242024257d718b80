"""Solvers for a constraint on the number of features."""
