"""`planner measure`: times this machine's kernels, host and links with PyTorch alone, and calibrates on them."""
