"""The rank of X, and the existence of the unpenalized estimate."""
