"""The time of a kernel and of a collective."""
