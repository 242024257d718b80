"""Proximal Newton for the lasso and the group lasso."""
