"""The `tf-buffers` command."""
