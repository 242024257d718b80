"""Compiled kernels. They do not validate their arguments, which `inputs` has already checked."""
