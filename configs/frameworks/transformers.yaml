# Hugging Face modules under DDP (zero 0) or PyTorch's FSDP.
version: transformers 5.27.1
versions:
  transformers 4.57.6: {}
sharded_logits: false
plain_loss_bytes: 14
fp32_norm_input: true
master_is_weight: true
