"""Finds the best strategy, and says why others lost."""
