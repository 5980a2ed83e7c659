"""Turns files, names and flags into a plan. What is particular to a framework is in `planner.frameworks`."""
