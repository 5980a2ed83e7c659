# Clock, bandwidth and SMs are from TechPowerUp's database. It runs Ada's kernels, not the B200's.
# Assumed: the RTX 4090's FLOPs a clock, the runtime memory and the network.
aliases: ['5090', rtx5090]
like: rtx-4090
generation: blackwell-rtx
bf16_tflops: 209.5
fp8_tflops: 419
memory_gib: 31.35
memory_gb_per_s: 1792
compute_units: 170
link_gb_per_s: 64
host_gb_per_s: 64
