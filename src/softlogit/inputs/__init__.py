"""Validate user input and convert it to a Problem. No lower layer validates input."""
