version: mindformers 2.1.0
attention_kernel: vendor
fused_activation: true
# Its loss keeps an fp32 log-softmax and a one-hot tensor. The backward makes two more of that size.
best_loss: plain
plain_loss_saved_bytes: 8
plain_loss_bytes: 16
