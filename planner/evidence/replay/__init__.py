"""Logs of collective calls: rebuilt into one job, checked, and replayed."""
