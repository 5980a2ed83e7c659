"""The command line. A module for each command parses its flags and calls the rest of the package."""
