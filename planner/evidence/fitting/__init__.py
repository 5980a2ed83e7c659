"""The stages of a calibration, which `planner.evidence.learning` runs in turn."""
