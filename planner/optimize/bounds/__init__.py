"""Lower bounds on step time, which rule out most layouts unsolved."""
