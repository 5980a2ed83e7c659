# An unknown code base. Assume that its loss is not optimised.
version: any
sharded_logits: false
plain_loss_bytes: 20
fused_activation: true
known: false
unsharded_in_pipeline: true
