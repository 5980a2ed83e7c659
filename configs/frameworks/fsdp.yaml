# PyTorch's FSDP around a plain model.
version: torch 2.13
master_is_weight: true
unsharded_in_pipeline: true
data_parallel: pytorch
separate_projections: true
recompute_stops_early: true
batch_major_sp: true
best_loss: compiled
