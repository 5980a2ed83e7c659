# The HBM2e H100 SXM5. Its memory is derived from the H100 NVL's reading.
like: h100-sxm
memory_gib: 93
memory_gb_per_s: 2396
gpus_per_node: 4
inter_node_gbit_per_gpu: 200
topology: mesh  # a board of four has no NVSwitch
dispatchers: [alltoall]
