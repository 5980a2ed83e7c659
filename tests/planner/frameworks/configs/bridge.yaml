ConfigContainer:
  model: {recompute_granularity: selective}
  mixed_precision: {grad_reduce_in_fp32: false}
perf_matrix:
  h100:
    num_gpus_8:
      common: {seq_length: 2048, mbs: 1, gbs: 32, tp: 2, pp: 1, vp: null}
    num_gpus_64:
      common: {seq_length: 2048, mbs: 1, gbs: 256, tp: 1, pp: 2, vp: 4}
      fp8_cs: {mbs: 2}
  gb200:
    num_gpus_16:
      common: {num_gpus_per_node: 4, seq_length: 4096, mbs: 4, gbs: 64, tp: 1, pp: 1}
