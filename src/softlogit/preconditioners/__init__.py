"""Approximations M of the Hessian, from its diagonal to the full matrix, that solve M v = g."""
