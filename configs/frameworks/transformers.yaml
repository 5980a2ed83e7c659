# Hugging Face modules under DDP (zero 0) or PyTorch's FSDP.
version: transformers 5.27.1
versions:
  transformers 4.57.6: {quantises_experts: true}
sharded_logits: false
fp32_norm_input: true
master_is_weight: true
data_parallel: pytorch
hugging_face: true
separate_projections: true
best_loss: linear
combine_saved_bytes: 4  # the outputs, before and after they are sorted back
quantises_experts: false  # bitsandbytes replaces only linear modules, which they no longer are
