"""What the frameworks' writers share."""
