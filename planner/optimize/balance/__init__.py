"""Chooses each stage's layers and recompute with CP-SAT."""
