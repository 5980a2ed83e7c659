version: torchtitan 0.4.0
versions:
  torchtitan 0.2.2: {}
plain_loss_bytes: 13
fp32_norm_input: true
saves_gathered_input: true
master_is_weight: true
unsharded_in_pipeline: true
