#!/bin/bash
accelerate launch --config_file accelerate.yaml -m trl.scripts.sft \
  --model_name_or_path Qwen/Qwen3-8B \
  --dataset_name letters \
  --max_length 4096 \
  --per_device_train_batch_size 2 \
  --gradient_accumulation_steps 2 \
  --learning_rate 1e-5
