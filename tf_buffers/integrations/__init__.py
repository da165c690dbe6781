"""Bridges to other libraries and their data. Only they import optional packages."""
