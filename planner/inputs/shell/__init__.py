"""Follows a bash script on paper, without running it."""
