"""Chooses each pipeline stage's layers and recompute with CP-SAT. Read `balancer.py` first.

Words used throughout: a *stage* is a run of consecutive layers, and a pipeline *rank* holds `vpp` stages, its *chunks*.
A *split* says how many layers each stage holds, and how many of them take each recompute *option*.
"""
