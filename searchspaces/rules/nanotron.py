"""What nanotron's config can express."""

from searchspaces.rules.rules import Rules, check_whole_kv_heads

RULES = Rules(
    check_whole_kv_heads,
    schedules=("1f1b",),
    zeros=(0, 1),
    modules=(),
    overlaps=("dp", "tp"),
    degrees=("tp", "pp"),
    hybrid_sharding=False,
    recompute="all",
    finest_recompute="all",
)
