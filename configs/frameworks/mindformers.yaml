version: mindformers 2.1.0
attention_kernel: vendor
fused_activation: true
