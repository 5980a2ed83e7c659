"""An unknown code base: anything that the simulator can price and that divides evenly."""

from searchspaces.rules.rules import Rules, check_experts, check_widths

RULES = Rules(check_widths, check_experts)
