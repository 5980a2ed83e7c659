# The runtime memory and the network are assumed.
aliases: ['4090', rtx4090]
like: a100-pcie-80gb
generation: ada
bf16_tflops: 165.2
fp8_tflops: 330
memory_gib: 23.5
memory_gb_per_s: 1008
compute_units: 128
inter_node_gbit_per_gpu: 25
