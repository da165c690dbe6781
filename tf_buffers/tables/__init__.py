"""Rows and columns of steps, and the indices and trees that find them."""
