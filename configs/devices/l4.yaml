# The rate is the datasheet's; bandwidth and SMs are from TechPowerUp's database.
# Assumed: the runtime memory, with ECC on, and the network.
aliases: [l4-24gb]
like: l40s
bf16_tflops: 121
fp8_tflops: 242
memory_gib: 21.95
memory_gb_per_s: 300
compute_units: 60
inter_node_gbit_per_gpu: 12.5
