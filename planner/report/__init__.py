"""Terminal and HTML: the only place where numbers become text."""
