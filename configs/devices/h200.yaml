like: h100-sxm
memory_gib: 139.8
memory_gb_per_s: 4800
