"""Analysis of a Problem: the existence of an optimum, and the spectrum of the Hessian."""
