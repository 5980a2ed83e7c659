"""The text that training runs and network benchmarks print."""
