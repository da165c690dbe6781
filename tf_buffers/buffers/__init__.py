"""The buffers."""
