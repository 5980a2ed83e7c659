# Without an NVLink bridge. The rate is the datasheet's; bandwidth and SMs are from TechPowerUp's database.
# Assumed: the runtime memory, with ECC off, and the network.
aliases: [a6000, rtxa6000]
like: a100-pcie-80gb
bf16_tflops: 154.8
memory_gib: 47.4
memory_gb_per_s: 768
compute_units: 84
inter_node_gbit_per_gpu: 25
