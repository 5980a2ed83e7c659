# Megatron-Core with Transformer Engine; also NeMo and Megatron-Bridge.
version: megatron-core 0.21.0
versions:
  megatron-core 0.20.1: {}
  megatron-core 0.19.2: {best_loss: native}  # it refuses Transformer Engine's loss
attention_kernel: vendor
vocab_multiple: 128
fused_activation: true
async_tp_backward: true
placeholder_gradients: true
userbuffers: true
transformer_engine: true
plain_loss_bytes: 6  # the 16-bit logits, and an fp32 copy that it works on in place
