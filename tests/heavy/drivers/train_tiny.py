"""Trains a tiny Llama on random tokens with the real transformers Trainer, on CPU ranks."""

import os

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

SEQ_LEN = 64
arguments, _ = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(return_remaining_strings=True)
if str(arguments.per_device_train_batch_size) == os.environ.get("FAILING_MICRO_BATCH"):
    raise ValueError("this micro-batch is made to fail")
config = LlamaConfig(num_hidden_layers=2, hidden_size=64, intermediate_size=128, num_attention_heads=2, vocab_size=256)
samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (512, SEQ_LEN))]
Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples).train()
