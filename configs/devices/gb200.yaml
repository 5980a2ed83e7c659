like: b200
bf16_tflops: 2500
fp8_tflops: 5000
fp4_tflops: 10000
memory_gib: 184.31
compute_units: 152
gpus_per_node: 4
nvlink_domain: 72
host_gb_per_s: 225  # two devices share one Grace CPU
dispatchers: [alltoall, hybridep]  # DeepEP assumes NVLink domains of 8
