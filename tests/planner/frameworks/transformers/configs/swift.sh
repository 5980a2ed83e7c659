NPROC_PER_NODE=8 \
swift sft \
  --model Qwen/Qwen3-8B \
  --dataset 'letters#600' 'notes#400' \
  --tuner_type full \
  --torch_dtype bfloat16 \
  --max_length 4096 \
  --deepspeed zero3 \
  --learning_rate 1e-5
