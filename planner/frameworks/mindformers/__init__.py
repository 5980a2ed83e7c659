"""MindFormers."""
