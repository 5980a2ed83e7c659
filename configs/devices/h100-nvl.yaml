# The fp8 peak is assumed to be twice the 16-bit one.
like: h100-pcie
bf16_tflops: 835
fp8_tflops: 1670
memory_gib: 93
memory_gb_per_s: 3900
compute_units: 132
