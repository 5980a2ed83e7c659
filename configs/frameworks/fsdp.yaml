# PyTorch's FSDP around a plain model.
version: torch 2.13
master_is_weight: true
unsharded_in_pipeline: true
