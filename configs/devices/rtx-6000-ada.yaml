# The L40S's chip. Clock, bandwidth and SMs are from TechPowerUp's database, and the rates follow from them.
# Assumed: the runtime memory, with ECC off, and the network.
aliases: [6000-ada, 6000ada, rtx6000ada, rtx6000-ada, rtx-6000-ada-generation]
like: l40s
bf16_tflops: 364.2
fp8_tflops: 728.5
memory_gib: 47.4
memory_gb_per_s: 960
compute_units: 142
inter_node_gbit_per_gpu: 25
