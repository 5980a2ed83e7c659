# The 32 GB SXM2 part. The network is assumed.
aliases: [v100-32gb, v100-sxm2-32gb]
like: a100-sxm-40gb
generation: volta
bf16_tflops: 125
has_bf16: false
memory_gib: 31.75
memory_gb_per_s: 900
compute_units: 80
link_gb_per_s: 150
host_gb_per_s: 16
dispatchers: [alltoall]
