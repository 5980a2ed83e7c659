# One of a package's two dies, as the framework sees it. The node size is assumed.
aliases: [910c]
like: ascend-910b
bf16_tflops: 376
memory_gib: 61.27
topology: switched
gpus_per_node: 16
nvlink_domain: 768
