# Formats that the planner can tell and does not read. See planner/inputs/refusals.py.
#   keys:    signatures of a file. Each is a few patterns, and some `dotted.name=value` must start with each.
#   command: a pattern in the command line that starts it.
#   flags:   our flags, each with the settings that give its value. A dash in a setting's name is an underscore.
#   always:  flags that hold for any job of this kind.
# An entry with neither keys nor a command is for a reader that knows the format, and reads only a part of it.

# Reinforcement learning, which also generates, and holds several models.
verl:
  what: &reinforcement reinforcement-learning job
  instead: &policy for the policy's training step alone, without generation, give flags
  command: '\bverl[./](trainer|experimental)\b|\bactor_rollout_ref\.'
  keys:
    - 'actor_rollout_ref\.'
    - '[\w.]*_target_=verl\.'
    - 'model\.partial_pretrain='
    - 'trainer\.n_gpus_per_node= trainer\.(experiment_name|nnodes)='
  flags:
    model: actor_rollout_ref.model.path model.partial_pretrain model.path
    global-batch: actor_rollout_ref.actor.ppo_mini_batch_size data.train_batch_size
    micro-batch: actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu data.micro_batch_size_per_gpu
    seq-len: data.max_length
    tp: actor_rollout_ref.actor.megatron.tensor_model_parallel_size
    pp: actor_rollout_ref.actor.megatron.pipeline_model_parallel_size
    cp: actor_rollout_ref.actor.megatron.context_parallel_size actor_rollout_ref.actor.ulysses_sequence_parallel_size
    ep: actor_rollout_ref.actor.megatron.expert_model_parallel_size
OpenRLHF:
  what: job
  instead: *policy
  command: '\bopenrlhf[./]cli\b'
  always: --framework transformers-deepspeed
  flags:
    model: pretrain
    seq-len: max_len
    global-batch: train_batch_size
    micro-batch: micro_train_batch_size
    zero: zero_stage
    lora-rank: lora_rank
NeMo RL:
  what: *reinforcement
  instead: *policy
  command: '\brun_(grpo|dpo|distillation)\w*\.py\b.*\bpolicy\.|\bnemo_rl[./]'
  keys: ['policy\.(train_global_batch_size|dtensor_cfg|megatron_cfg)']
  flags:
    model: policy.model_name
    seq-len: policy.max_total_sequence_length
    global-batch: policy.train_global_batch_size
    micro-batch: policy.train_micro_batch_size
AReaL:
  what: *reinforcement
  instead: *policy
  command: '\bareal[./]launcher\b'
  keys: ['allocation_mode= trial_name=']
  flags: {model: actor.path}
ROLL:
  what: *reinforcement
  instead: *policy
  keys: ['actor_train\.(strategy_args|training_args)\.']
  flags: {model: pretrain, micro-batch: actor_train.training_args.per_device_train_batch_size}
SkyRL:
  what: *reinforcement
  instead: *policy
  command: '\bskyrl\w*\.(train\.)?entrypoints\b'
  keys: ['trainer\.policy\.model\. generator\.']
  flags: {model: trainer.policy.model.path}
MindSpeed-RL:
  what: *reinforcement
  instead: *policy
  keys: ['actor_config\. rl_config\.']
  flags:
    seq-len: megatron_training.seq_length
    global-batch: megatron_training.global_batch_size
    tp: actor_config.tensor_model_parallel_size
    pp: actor_config.pipeline_model_parallel_size
NeMo-Aligner:
  what: alignment job
  instead: *policy
  keys: ['trainer\.(ppo|dpo|rm|spin|kto|reinforce|rs)\.']
  flags: {tp: model.tensor_model_parallel_size, pp: model.pipeline_model_parallel_size}
ms-swift:
  what: preference or reinforcement-learning job
  instead: *policy
  flags: &megatron
    model: model hf_checkpoint
    seq-len: max_length seq_length training.seq_len
    global-batch: global_batch_size training.global_batch_size
    micro-batch: micro_batch_size training.local_batch_size
    tp: tensor_model_parallel_size parallelism.tensor_parallel_degree
    pp: pipeline_model_parallel_size parallelism.pipeline_parallel_degree
    cp: context_parallel_size parallelism.context_parallel_degree
    ep: expert_model_parallel_size parallelism.expert_parallel_degree
slime:
  what: job on a back end other than Megatron
  instead: *policy
  always: --framework transformers --zero 3
  flags: *megatron

# Trainers.
Primus:
  what: experiment on a back end other than Megatron
  flags: *megatron
GPT-NeoX:
  command: '\bdeepy\.py\b'
  keys:
    - 'pipe_parallel_size= model_parallel_size='
    - 'num_layers= (pos_emb|no_weight_tying|output_layer_parallelism)='
  always: --framework deepspeed
  flags:
    seq-len: seq_length
    global-batch: train_batch_size
    micro-batch: train_micro_batch_size_per_gpu
    tp: model_parallel_size
    zero: zero_optimization.stage
NeMo Automodel:
  command: '\bautomodel (finetune|pretrain)\b|\bnemo_automodel[./]'
  keys: ['[\w.]*_target_=nemo_automodel\.', 'step_scheduler\.(local|global)_batch_size=']
  always: --framework transformers --zero 3
  flags:
    model: model.pretrained_model_name_or_path model.config.pretrained_model_name_or_path
    seq-len: packed_sequence.packed_sequence_size dataset.seq_length dataset.seq_len
    global-batch: step_scheduler.global_batch_size
    micro-batch: step_scheduler.local_batch_size
    tp: distributed.tp_size
    pp: distributed.pp_size
    cp: distributed.cp_size
    ep: distributed.ep_size
    lora-rank: peft.dim
torchtune:
  command: '(^|[ /])tune run\b'
  keys: ['[\w.]*_component_=torchtune\.']
  always: --framework fsdp
  flags:
    gpus: nproc_per_node
    seq-len: tokenizer.max_seq_len
    micro-batch: batch_size
    tp: tensor_parallel_dim
    lora-rank: model.lora_rank
NeMo 2:
  what: recipe
  command: '\bnemo llm (pretrain|finetune)\b'
  keys: ['[\w.]*_target_=nemo\.(lightning|collections\.llm)\.']
  flags:
    seq-len: data.seq_length
    global-batch: data.global_batch_size
    micro-batch: data.micro_batch_size
    tp: trainer.strategy.tensor_model_parallel_size
    pp: trainer.strategy.pipeline_model_parallel_size
    cp: trainer.strategy.context_parallel_size
LLM Foundry:
  keys: ['global_train_batch_size= (train_loader\.|device_train_microbatch_size=) max_duration=']
  always: --framework fsdp
  flags:
    model: model.pretrained_model_name_or_path
    seq-len: max_seq_len variables.max_seq_len
    global-batch: global_train_batch_size
    micro-batch: device_train_microbatch_size
OLMo:
  keys: ['global_train_batch_size= model\.max_sequence_length=']
  always: --framework fsdp
  flags:
    seq-len: model.max_sequence_length
    global-batch: global_train_batch_size
    micro-batch: device_train_microbatch_size
LitGPT:
  command: '\blitgpt (pretrain|finetune\w*)\b'
  keys: ['out_dir= train\.(max_seq_length|max_tokens|lr_warmup_steps)=']
  always: --framework fsdp
  flags:
    model: model_name checkpoint_dir
    seq-len: train.max_seq_length
    global-batch: train.global_batch_size
    micro-batch: train.micro_batch_size
    lora-rank: lora_r
Modalities:
  keys: ['[\w.]*component_key= [\w.]*variant_key=']
  always: --framework fsdp
  flags:
    seq-len: settings.step_profile.sequence_length
    micro-batch: settings.step_profile.local_train_micro_batch_size
Meta Lingua:
  keys: ['distributed\.fsdp_type= model\.(dim|n_layers)=']
  always: --framework fsdp
  flags: {seq-len: data.seq_len, micro-batch: data.batch_size, tp: distributed.tp_size}
VeOmni:
  keys: ['train\.(data_parallel_mode|ulysses_parallel_size|enable_full_shard)=']
  always: --framework transformers --zero 3
  flags:
    model: model.model_path model.config_path
    seq-len: data.max_seq_len
    global-batch: train.global_batch_size
    micro-batch: train.micro_batch_size
PaddleNLP:
  command: '\bpaddle\.distributed\.launch\b'
  keys: ['model_name_or_path= tensor_parallel_degree= (sharding|pipeline_parallel_degree)=']
  flags:
    model: model_name_or_path
    seq-len: max_seq_length
    micro-batch: per_device_train_batch_size
    tp: tensor_parallel_degree
    pp: pipeline_parallel_degree
MaxText:
  command: '\b[Mm]ax[Tt]ext[./]train\b'
  keys: ['ici_(fsdp|tensor|data)_parallelism=']
  flags: {model: model_name, seq-len: max_target_length, micro-batch: per_device_batch_size}
Levanter:
  keys: ['trainer\.(model_axis_size|per_device_parallelism|fsdp_axis)=']
  flags: {seq-len: model.seq_len, global-batch: trainer.train_batch_size}
ColossalAI:
  what: job
  command: '\bcolossalai run\b'
  flags: {seq-len: max_length, micro-batch: batch_size, tp: tp, pp: pp}
Galvatron:
  what: job
  command: '--(global_tp_deg|galvatron_config_path)\b'
  flags: {seq-len: seq_length, global-batch: global_train_batch_size, tp: global_tp_deg, pp: pp_deg}
torchtitan:
  what: command for a Python recipe
  command: 'torchtitan[./]train\b.* --module\b'
  always: --framework torchtitan
  flags: *megatron
