"""Data only: devices, frameworks, models, spaces and examples."""
