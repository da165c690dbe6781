"""The private state that buffers and their parts are made of."""
