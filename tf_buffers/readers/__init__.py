"""Readers decide which stored steps can start an item, and what a start expands to."""
