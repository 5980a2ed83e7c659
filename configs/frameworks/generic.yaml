# An unknown code base. Assume that neither its loss nor its sequence parallelism is optimised.
version: any
sharded_logits: false
plain_loss_bytes: 20
fused_activation: true
saves_gathered_input: true
known: false
unsharded_in_pipeline: true
