"""One file per input format. Each ends in a `Reading`."""
