aliases: [a100-pcie, a100-80gb-pcie]
like: a100-sxm-80gb
memory_gib: 79.14
memory_gb_per_s: 1935
link_gb_per_s: 32
topology: pcie
dispatchers: [alltoall]
