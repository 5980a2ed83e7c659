"""Turns the files of other tools, and our own, into a `Reading`. `registry` lists the readers."""
