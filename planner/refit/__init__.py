"""Refits the shipped constants from published runs and kernel timings: `python -m planner.refit DATA`."""
