work_group: ${TEAM:research}
exp_name: ${EXP_NAME:small}
modules:
  pre_trainer:
    framework: megatron
    config: pre_trainer.yaml
    model: ${PRIMUS_MODEL:llama3_8B}.yaml
    overrides:
      num_layers: 8
      tensor_model_parallel_size: ${PRIMUS_TP:2}
      micro_batch_size: 2
      global_batch_size: 64
      seq_length: 8192
      overlap_param_gather: true
      disable_wandb: true
