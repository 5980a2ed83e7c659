# Megatron-Core with Transformer Engine; also NeMo and Megatron-Bridge.
version: megatron-core 0.21.0
versions:
  megatron-core 0.20.1: {}
  megatron-core 0.19.2: {}
attention_kernel: vendor
vocab_multiple: 128
plain_loss_bytes: 8
fused_activation: true
async_tp_backward: true
placeholder_gradients: true
splits_pipeline_traffic: true
userbuffers: true
