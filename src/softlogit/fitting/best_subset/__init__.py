"""The search for the best subset of features, and the selection of its size."""
