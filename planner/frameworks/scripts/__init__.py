"""Launch scripts: from the commands that they would start to the readers of each framework."""
