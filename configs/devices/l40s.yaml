like: a100-pcie-80gb
generation: ada
bf16_tflops: 362
fp8_tflops: 733
memory_gib: 44.52
memory_gb_per_s: 864
compute_units: 142
inter_node_gbit_per_gpu: 400
