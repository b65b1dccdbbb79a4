"""The order of an epoch: its items, their line, and the windows that a worker cuts."""
