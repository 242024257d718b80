"""Validation of Dask arrays and frames."""
