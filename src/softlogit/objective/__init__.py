"""The objective function, its derivatives and its penalties."""
