# The runtime memory and the network are assumed.
like: h100-sxm
memory_gib: 95
memory_gb_per_s: 4000
gpus_per_node: 4
inter_node_gbit_per_gpu: 200
topology: mesh
host_gb_per_s: 450
dispatchers: [alltoall]
