like: mi325x
bf16_tflops: 1307
memory_gib: 191.98
memory_gb_per_s: 5300
