# The A10G of AWS's G5 instances, whose tensor cores run at half the rate of an A10's. The bandwidth is from
# TechPowerUp's database. Assumed: 80 SMs of 512 FLOPs a clock at 1.71 GHz, the runtime memory, and the network.
aliases: [a10g-24gb]
like: a100-pcie-80gb
bf16_tflops: 70
memory_gib: 21.98
memory_gb_per_s: 600
compute_units: 80
inter_node_gbit_per_gpu: 12.5
