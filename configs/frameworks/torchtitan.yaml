version: torchtitan 0.4.0
versions:
  torchtitan 0.2.2:
    fused_activation: false
    separate_projections: true
    combine_saved_bytes: 4  # as fp32
    combines_gathered_tokens: true
    whole_embedding_gradient: true
    shards_by_expert: true
    per_op_policy: alternate
    batch_major_sp: true
    mxfp8_saves_16_bits: false
    saves_gathered_keys: false
    attends_to_gathered_keys: false
    defers_hybrid_all_reduce: false
    reduces_in_fp32: true  # the only value of its mixed_precision_reduce
# Where the releases differ by much, a plan that names none is priced with the one that costs more.
if_unstated:
  per_op_policy: alternate
  batch_major_sp: true
  attends_to_gathered_keys: false
  defers_hybrid_all_reduce: false
saves_gathered_input: true
gathers_before_latents: true
saves_gathered_keys: true
attends_to_gathered_keys: true
defers_hybrid_all_reduce: true
mxfp8_saves_16_bits: true  # but for the layers that a recipe lists, and an export lists none
master_is_weight: true
one_weight_dtype: true  # training.dtype
unsharded_in_pipeline: true
data_parallel: pytorch
best_loss: compiled
fused_activation: true
combine_saved_bytes: 2
per_op_policy: regions
