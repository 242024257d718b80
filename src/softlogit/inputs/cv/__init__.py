"""Cross-validation splitters and the default folds."""
