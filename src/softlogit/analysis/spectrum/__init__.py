"""The extreme eigenvalues of the Hessian, and bounds on them."""
