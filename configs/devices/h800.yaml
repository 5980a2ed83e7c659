like: h100-sxm
link_gb_per_s: 200
