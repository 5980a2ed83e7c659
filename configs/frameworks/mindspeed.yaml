version: MindSpeed on Megatron 0.12.1
attention_kernel: vendor
vocab_multiple: 128
fused_activation: true
async_tp_backward: true
plain_loss_bytes: 6
best_loss: native
