"""PyTorch's FSDP around a plain model. It has no launcher here, so the rules keep to what such code commonly does."""

from searchspaces.rules.rules import Rules

RULES = Rules(zeros=(2, 3), modules=(), overlaps=("dp",), degrees=())
