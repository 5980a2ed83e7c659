"""Choose a strategy, explain it, hand it over."""
