like: b200
fp4_tflops: 13500
memory_gib: 267.69
inter_node_gbit_per_gpu: 800
