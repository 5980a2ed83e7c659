"""nanotron: its YAML."""
