"""A folder for each framework or tool: its files in, its files out and its logs. `registry` lists them."""
