"""Storage layouts of X (dense, sparse and sharded), their protocols, and the targets."""
