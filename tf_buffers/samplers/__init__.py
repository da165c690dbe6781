"""Samplers decide which of the drawable items to draw. They never see data."""
