"""What one micro-batch costs in one layer on one rank. The search's bounds call the same formulas, on arrays."""
