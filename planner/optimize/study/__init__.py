"""The Optuna study that decides which layout to try next. Read `search.py` first."""
