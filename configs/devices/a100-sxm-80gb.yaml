# NVIDIA A100 SXM, 80 GB.
aliases: [a100, a100-80gb, a100-sxm, a100-sxm4-80gb]
generation: ampere
bf16_tflops: 312
memory_gib: 79.15
memory_gb_per_s: 2039
compute_units: 108
link_gb_per_s: 300
inter_node_gbit_per_gpu: 200
dispatchers: [alltoall, deepep, hybridep]
