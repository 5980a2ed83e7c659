# Formats that the planner can tell and does not read. See planner/inputs/refusals.py.
#   keys:    signatures of a file. Each is a few patterns, and some `dotted.name=value` must start with each.
#   command: a pattern in the command line that starts it.
#   flags:   our flags, each with the settings that give its value. A dash in a setting's name is an underscore.
#   always:  flags that hold for any job of this kind.
verl:
  what: &reinforcement reinforcement-learning job
  instead: &policy for the policy's training step alone, without generation, give flags
  command: '\bverl[./]trainer\b|\bactor_rollout_ref\.'
  keys: ['actor_rollout_ref\.']
  flags:
    model: actor_rollout_ref.model.path model.partial_pretrain
    global-batch: actor_rollout_ref.actor.ppo_mini_batch_size
    micro-batch: actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu
    tp: actor_rollout_ref.actor.megatron.tensor_model_parallel_size
    pp: actor_rollout_ref.actor.megatron.pipeline_model_parallel_size
    cp: actor_rollout_ref.actor.megatron.context_parallel_size actor_rollout_ref.actor.ulysses_sequence_parallel_size
    ep: actor_rollout_ref.actor.megatron.expert_model_parallel_size
GPT-NeoX:
  command: '\bdeepy\.py\b'
  keys: ['pipe_parallel_size= model_parallel_size=', 'num_layers= pos_emb= train_micro_batch_size_per_gpu=']
  flags:
    seq-len: seq_length
    global-batch: train_batch_size
    micro-batch: train_micro_batch_size_per_gpu
    tp: model_parallel_size
    zero: zero_optimization.stage
