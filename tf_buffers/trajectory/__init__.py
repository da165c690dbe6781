"""The buffer of whole episodes."""
