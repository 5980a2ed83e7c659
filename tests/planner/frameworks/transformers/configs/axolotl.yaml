base_model: meta-llama/Meta-Llama-3.1-8B
datasets:
  - path: letters.jsonl
    type: alpaca
output_dir: ./out

sequence_len: 4096
sample_packing: true
micro_batch_size: 2  # as much as fits
gradient_accumulation_steps: 4
num_epochs: 2
optimizer: adamw_torch_fused
learning_rate: 2e-5

bf16: auto
gradient_checkpointing: true
attn_implementation: flash_attention_2
special_tokens:
  pad_token: <|end_of_text|>
