# A strategy to check: planner estimate plan.yaml
model: {name: llama3-70b, layers: 80, hidden: 8192, ffn_hidden: 28672, heads: 64, kv_heads: 8, vocab: 128256}
cluster: {device: a100, gpus: 64}
job: {seq_len: 4096, global_batch: 256}
strategy: {tp: 4, pp: 8, vpp: 2, micro_batch: 1}
