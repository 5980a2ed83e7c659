# The HBM2e H100, capped at 500 W.
like: h100-94gb
gpus_per_node: 8
inter_node_gbit_per_gpu: 400
power_share: 0.714  # of 700 W
topology: switched
dispatchers: [alltoall, deepep, hybridep]
