"""What does one strategy cost? Pure functions of frozen records."""
