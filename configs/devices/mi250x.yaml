# One of a card's two dies, as the framework sees it. The network is assumed.
like: mi325x
bf16_tflops: 191.5
fp8_tflops: 0
memory_gib: 63.98
memory_gb_per_s: 1640
compute_units: 110
link_gb_per_s: 175
host_gb_per_s: 32
inter_node_gbit_per_gpu: 100
