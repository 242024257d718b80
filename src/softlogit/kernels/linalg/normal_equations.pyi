"""This module has no names for Python: it is called from Cython."""
