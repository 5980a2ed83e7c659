# An unknown code base. Assume that the costly things are not optimised.
version: any
sharded_logits: false
plain_loss_bytes: 26
