language_model: {num_layers: 6, hidden_size: 1024, num_attention_heads: 16, num_query_groups: 4, gated_linear_unit: False}
model_parallel: {tensor_model_parallel_size: 2, context_parallel_size: 2, bf16: True}
swiglu: True
vocab_size: null
padded_vocab_size: 32000
seq_length: 8192
micro_batch_size: 1
global_batch_size: 8
context_parallel_algo: ulysses_cp_algo
nproc_per_node: 8
nnodes: 2
