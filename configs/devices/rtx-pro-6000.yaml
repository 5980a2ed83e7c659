# The 600 W RTX PRO 6000 Blackwell, not the Max-Q. Clock, bandwidth and SMs are from TechPowerUp's database. It runs
# Ada's kernels, not the B200's. Assumed: the L40S's FLOPs a clock, the runtime memory and the network.
aliases: [pro-6000, pro6000, rtxpro6000, rtx-pro6000, rtx-pro-6000-blackwell]
like: l40s
generation: blackwell-rtx
bf16_tflops: 503.8
fp8_tflops: 1007.6
memory_gib: 94.97
memory_gb_per_s: 1792
compute_units: 188
link_gb_per_s: 64
host_gb_per_s: 64
inter_node_gbit_per_gpu: 100
