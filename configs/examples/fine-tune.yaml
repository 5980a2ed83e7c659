# A LLaMA-Factory config. docs/fine-tuning.md plans it for eight A100s.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
stage: sft
do_train: true
finetuning_type: full

dataset: support_tickets
template: qwen
cutoff_len: 4096
max_samples: 20000

output_dir: saves/support
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 1.0e-5
num_train_epochs: 2
bf16: true
