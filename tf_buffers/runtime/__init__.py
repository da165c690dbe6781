"""Atomic calls, the lock, variables and random numbers."""
