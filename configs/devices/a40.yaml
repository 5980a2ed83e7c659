# Without an NVLink bridge. Clock, bandwidth and SMs are from TechPowerUp's database; an SM does 1,024 FLOPs a clock,
# as in the RTX A6000. Assumed: the runtime memory, with ECC on, and the network.
aliases: [a40-48gb]
like: a100-pcie-80gb
bf16_tflops: 149.7
memory_gib: 44.34
memory_gb_per_s: 696
compute_units: 84
inter_node_gbit_per_gpu: 25
