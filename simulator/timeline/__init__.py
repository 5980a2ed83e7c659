"""One step laid out in time, operator by operator. It places the estimate's durations and bytes, and prices nothing."""
