# The compute units are the MI300X's.
generation: cdna
bf16_tflops: 1300
fp8_tflops: 2610
memory_gib: 255.98
memory_gb_per_s: 6000
compute_units: 304
link_gb_per_s: 448
topology: mesh
host_gb_per_s: 64
inter_node_gbit_per_gpu: 400
