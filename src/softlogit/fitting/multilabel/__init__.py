"""The fit of many independent binary labels to one X."""
