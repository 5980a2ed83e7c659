"""What starts a process of training code."""
