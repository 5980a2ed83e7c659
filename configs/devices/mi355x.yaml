like: mi325x
bf16_tflops: 2500
fp8_tflops: 5000
memory_gib: 287.98
memory_gb_per_s: 8000
compute_units: 256
link_gb_per_s: 535.5
