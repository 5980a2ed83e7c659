like: b200
bf16_tflops: 2500
fp8_tflops: 5000
memory_gib: 184.31
compute_units: 152
gpus_per_node: 4
nvlink_domain: 72
