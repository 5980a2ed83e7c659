aliases: [h100, h100-80gb, h100-sxm-80gb, h100-80gb-hbm3]
generation: hopper
bf16_tflops: 989
fp8_tflops: 1979
memory_gib: 79.18
memory_gb_per_s: 3350
compute_units: 132
link_gb_per_s: 450
host_gb_per_s: 64
inter_node_gbit_per_gpu: 400
dispatchers: [alltoall, deepep, hybridep]
