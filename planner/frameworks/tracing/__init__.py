"""What every framework's dry run shares: one rank's real step on fake tensors, and a model of the GPU's allocator.

Only `records`, `limits` and `allocator` can be imported without torch. The rest runs in the process of `worker`.
"""
