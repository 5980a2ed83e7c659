# Plain tensor, pipeline and data parallelism, for old or cautious code bases.
cp: 1
vpp: 1
schedule: 1f1b
zero: [0, 1]
overlap_tp: false
overlap_ep: false
recompute_modules: []
