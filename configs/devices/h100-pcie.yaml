like: h100-sxm
bf16_tflops: 756
fp8_tflops: 1513
memory_gib: 79.11
memory_gb_per_s: 2000
compute_units: 114
link_gb_per_s: 64
topology: pcie
