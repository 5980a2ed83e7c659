"""Shows results to people. The rest of the code hands over numbers, and they are formatted here."""
