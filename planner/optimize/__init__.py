"""Finds the fastest safe plan, and proves how near the best it is."""
