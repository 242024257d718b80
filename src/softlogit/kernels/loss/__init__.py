"""The fused passes over the rows that compute the loss and its derivatives."""
