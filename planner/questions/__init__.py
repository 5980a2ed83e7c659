"""Questions that take several estimates or searches to answer."""
