version: MindSpeed on Megatron 0.12.1
attention_kernel: vendor
vocab_multiple: 128
plain_loss_bytes: 8
fused_activation: true
async_tp_backward: true
