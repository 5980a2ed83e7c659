"""What real runs and dry runs showed, as text for the terminal."""
