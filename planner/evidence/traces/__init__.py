"""Per-rank traces of real steps: merged, measured, and set against a prediction."""
