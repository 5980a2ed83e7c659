like: h100-sxm
bf16_tflops: 148
fp8_tflops: 296
memory_gib: 95
memory_gb_per_s: 4000
compute_units: 78
inter_node_gbit_per_gpu: 200
