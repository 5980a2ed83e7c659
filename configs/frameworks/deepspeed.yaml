version: deepspeed 0.20.3
plain_loss_bytes: 8
splits_pipeline_traffic: true
data_parallel: deepspeed
overlaps_weight_gather: false
