"""Data frames: column names, categorical columns and one-hot encoding."""
