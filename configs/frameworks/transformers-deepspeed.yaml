# Hugging Face modules under DeepSpeed's ZeRO.
version: transformers 5.27.1 with deepspeed 0.20.3
versions:
  transformers 4.57.6 with deepspeed 0.20.3: {}
sharded_logits: false
plain_loss_bytes: 14
fp32_norm_input: true
deepspeed_zero: true
