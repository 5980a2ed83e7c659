aliases: [a100-40gb, a100-sxm4-40gb]
like: a100-sxm-80gb
memory_gib: 39.38
memory_gb_per_s: 1555
inter_node_gbit_per_gpu: 100
