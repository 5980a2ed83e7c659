generation: blackwell
bf16_tflops: 2250
fp8_tflops: 4500
fp4_tflops: 9000
memory_gib: 178.35
memory_gb_per_s: 8000
compute_units: 148
link_gb_per_s: 900
host_gb_per_s: 64
inter_node_gbit_per_gpu: 400
dispatchers: [alltoall, deepep, hybridep]
