"""What MindSpeed accepts: Megatron 0.12.1's rules, and its own recompute switches."""

from dataclasses import replace

from searchspaces.rules import megatron
from searchspaces.rules.rules import check_whole_kv_heads

RULES = replace(
    megatron.RULES,
    check_dense=check_whole_kv_heads,
    zeros=(0, 1),
    cp_modes=("ring", "a2a"),
    modules=(),
    overlaps=("dp",),
    finest_recompute="shared",
)
