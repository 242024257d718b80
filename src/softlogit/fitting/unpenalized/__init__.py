"""Fits without a penalty: the limit model under separation, and Firth's estimate."""
