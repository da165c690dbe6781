"""The buffer of steps on a cluster."""
