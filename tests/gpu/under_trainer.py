"""Trains a plan with Hugging Face's Trainer, from its exported arguments, on random weights and tokens."""

import os
from pathlib import Path

import torch
import transformers
from random_tokens import RandomTokens
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from planner.frameworks.transformers import write_deepspeed
from planner.frameworks.transformers.dry_run_model import config_of
from planner.frameworks.transformers.write_arguments import (
    as_flags,
    fsdp_arguments,
    head_environment,
    liger_config,
    script_arguments,
    trainer_arguments,
    uses_deepspeed,
    uses_fsdp,
)
from planner.frameworks.writing.text import words

# What a user's script would add. The rate is so low that a router stays as balanced as it was drawn.
OWN_ARGUMENTS = {"output_dir": "out", "max_steps": 1000, "learning_rate": 1e-7, "save_strategy": "no"}


def sample_of(run):
    tokens = torch.randint(run.model.vocab, (run.job.seq_len,))
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}


class Metering(transformers.TrainerCallback):
    def __init__(self, meter):
        self.meter = meter

    def on_train_begin(self, *_, **__):
        self.meter.start()

    def on_step_end(self, *_, **__):
        self.meter.step_ended()


def training_arguments(run, own_arguments):
    arguments = trainer_arguments(run) | OWN_ARGUMENTS
    if uses_fsdp(run):
        arguments |= fsdp_arguments(run)
    if uses_deepspeed(run):
        name, text = write_deepspeed.config_file(write_deepspeed.config(run))
        Path(name).write_text(text)
        arguments["deepspeed"] = name
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parsed, *_ = parser.parse_args_into_dataclasses(words(as_flags(arguments | own_arguments)))
    parsed.liger_kernel_config = liger_config(run.job) or None
    return parsed


def quantise(model, script):
    """As `from_pretrained` does with `load_in_4bit`."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    storage = getattr(torch, script["bnb_4bit_quant_storage"] or "uint8")
    options = {"compress_statistics": script["use_bnb_nested_quant"], "quant_type": "nf4", "quant_storage": storage}
    for name in [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]:
        old = model.model.get_submodule(name)
        new = Linear4bit(old.in_features, old.out_features, False, old.weight.dtype, device="meta", **options)
        new.weight = Params4bit(old.weight.data, requires_grad=False, module=new, **options).to(old.weight.device)
        new.bias = old.bias
        model.model.set_submodule(name, new)
    model.is_loaded_in_4bit = True


def build(run, device):
    script = script_arguments(run)
    options = {"dtype": getattr(torch, script["dtype"]), "attn_implementation": script["attn_implementation"]}
    if run.model.moe and run.job.expert_kernel == "loop":
        options["experts_implementation"] = "eager"
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config_of(run.model), **options)
    if script.get("load_in_4bit"):
        quantise(model, script)
    if not script.get("use_peft"):
        return model
    import peft

    adapters = peft.LoraConfig(
        r=script["lora_r"],
        target_modules=script["lora_target_modules"],
        lora_dropout=script["lora_dropout"],
        task_type="CAUSAL_LM",
    )
    with device:
        return peft.get_peft_model(model, adapters)


class DdpWithoutPeers(torch.nn.parallel.DistributedDataParallel):
    """DDP's own hook needs a reduction's result, which torch's fake group does not return."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_comm_hook(None, noop_hook)


def train(run, meter, own_arguments):
    torch.nn.parallel.DistributedDataParallel = DdpWithoutPeers
    os.environ.update(head_environment(run))
    arguments = training_arguments(run, own_arguments)
    model = build(run, arguments.device)
    transformers.Trainer(
        model, arguments, train_dataset=RandomTokens(run, sample_of), callbacks=[Metering(meter)]
    ).train()
