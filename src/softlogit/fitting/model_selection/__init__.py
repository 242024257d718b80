"""Folds, and the choice of C by cross-validation."""
