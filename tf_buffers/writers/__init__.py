"""Writers decide which row a new step takes, if any."""
