"""The fine-tuning tools' configs and commands, read as plans."""
