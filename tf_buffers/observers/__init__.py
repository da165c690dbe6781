"""Observers that stand between a driver and its buffers."""
