"""SimuMax, a simulator whose inputs we read."""
