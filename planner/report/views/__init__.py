"""A simulated step as files for other viewers: a trace, a memory timeline and a PyTorch snapshot."""
