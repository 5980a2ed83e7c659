"""What the Trainer of transformers 5.27.1 accepts: DDP (zero 0), or FSDP that keeps (2) or frees (3) its weights."""

from searchspaces.rules.rules import Rules

RULES = Rules(
    zeros=(0, 2, 3),
    modules=(),
    overlaps=("dp",),
    degrees=(),
    recompute="all",
    finest_recompute="all",
)
