# Hugging Face modules under DeepSpeed's ZeRO.
version: deepspeed 0.20.3 under transformers 5.27.1
versions:
  deepspeed 0.20.3 under transformers 4.57.6: {quantises_experts: true}
sharded_logits: false
fp32_norm_input: true
data_parallel: deepspeed
overlaps_weight_gather: false
hugging_face: true
separate_projections: true
recompute_stops_early: true
best_loss: linear
combine_saved_bytes: 4  # the outputs, before and after they are sorted back
quantises_experts: false  # bitsandbytes replaces only linear modules, which they no longer are
