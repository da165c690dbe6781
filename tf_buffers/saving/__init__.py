"""Saves and checkpoints."""
