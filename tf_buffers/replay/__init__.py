"""The buffer of steps."""
