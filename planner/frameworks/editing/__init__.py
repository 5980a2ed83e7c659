"""Editors that change a few settings of a user's file and keep the rest, for `planner apply`."""
