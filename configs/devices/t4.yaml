# Tesla T4. Rate, bandwidth and SMs are the datasheet's. Assumed: the runtime memory and the network.
aliases: [t4-16gb]
like: v100
generation: turing
bf16_tflops: 65
has_bf16: false
memory_gib: 14.56
memory_gb_per_s: 320
compute_units: 40
link_gb_per_s: 16
topology: pcie
host_gb_per_s: 16
gpus_per_node: 4
inter_node_gbit_per_gpu: 12.5
