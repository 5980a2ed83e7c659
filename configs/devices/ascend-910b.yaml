# The B3 part. The compute units are assumed to be the 910C's.
aliases: [910b]
generation: ascend
bf16_tflops: 313
memory_gib: 60.97
memory_gb_per_s: 1600
compute_units: 24
link_gb_per_s: 196
topology: mesh
inter_node_gbit_per_gpu: 200
