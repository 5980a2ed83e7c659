like: gb200
fp4_tflops: 15000
memory_gib: 276.5
inter_node_gbit_per_gpu: 800
