# Without an NVLink bridge. Clock, bandwidth and SMs are from TechPowerUp's database. With fp32 accumulation a GeForce
# SM does 512 FLOPs a clock, as in the RTX 4090. Assumed: the runtime memory and the network.
aliases: ['3090', rtx3090]
like: a100-pcie-80gb
bf16_tflops: 71.2
memory_gib: 23.56
memory_gb_per_s: 936
compute_units: 82
inter_node_gbit_per_gpu: 25
