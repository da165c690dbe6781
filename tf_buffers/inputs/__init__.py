"""Specs, and the checks of users' values."""
