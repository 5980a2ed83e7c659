### model
model_name_or_path: Qwen/Qwen2.5-7B-Instruct

### method
stage: sft
do_train: true
finetuning_type: full
deepspeed: zero.json  # shared with other jobs

### dataset
dataset: letters,notes
template: qwen
cutoff_len: 4096
max_samples: 500

### train
output_dir: saves/letters
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 1.0e-5
num_train_epochs: 2.0
bf16: true
