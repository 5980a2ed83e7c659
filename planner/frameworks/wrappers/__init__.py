"""Programs that train with Megatron, under their own names and defaults."""
