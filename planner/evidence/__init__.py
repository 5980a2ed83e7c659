"""Real traces and logs, replay and calibration."""
