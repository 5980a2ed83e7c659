model: {model_name_or_path: ./weights/Qwen3-8B/, init_model_with_meta_device: true}
data: {cutoff_len: 4096}
parallel: {fsdp_size: 8, fsdp_modules: ["model.layers.{*}"], recompute: true}
training: {stage: pt, per_device_train_batch_size: 1, gradient_accumulation_steps: 2, lr: 1.0e-5}
