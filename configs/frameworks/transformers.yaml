# Hugging Face modules under DDP (zero 0) or PyTorch's FSDP.
version: transformers 5.27.1
versions:
  transformers 4.57.6: {quantises_experts: true, shards_by_expert: false}
  transformers 4.51.3: {quantises_experts: true, shards_by_expert: false, pins_recomputed_inputs: true}
sharded_logits: false
fp32_norm_input: true
master_is_weight: true
data_parallel: pytorch
hugging_face: true
shards_by_expert: true
separate_projections: true
recompute_stops_early: true
best_loss: linear
combine_saved_bytes: 4  # the outputs, before and after they are sorted back
quantises_experts: false  # bitsandbytes replaces only linear modules, which they no longer are
