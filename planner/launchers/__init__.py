"""One file per framework that a plan can be exported to."""
