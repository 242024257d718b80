"""The lasso's passes, which read only the columns of its working set."""
