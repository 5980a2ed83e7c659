like: a100-sxm-80gb
link_gb_per_s: 200
