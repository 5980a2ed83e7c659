"""Trains a transformers model on CPU ranks under an exported DeepSpeed config, and then unsplit in plain PyTorch."""

import json
import os
import sys
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}

import cpu_ranks
import deepspeed
import torch
import transformers
from deepspeed.moe.utils import configure_moe_param_groups
from torch.utils._pytree import tree_leaves
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM  # noqa: F401  # loaded once, before the ranks fork

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++


def build(folder):
    config = transformers.AutoConfig.for_model(**json.loads((folder / "config.json").read_text()))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.load_state_dict(torch.load(folder / "weights.pt")["state"])
    return model


def adam(parameters):
    """With so large an epsilon the step grows with the gradient, so that a wrong scale would show."""
    return torch.optim.AdamW(parameters, lr=0.3, eps=1.0, weight_decay=0)


def adam_for_experts(parameters):
    """As the export's note asks."""
    return adam(configure_moe_param_groups(list(parameters)))


def loss_of(model, tokens):
    """The model's own, as the export's note asks."""
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    return model(input_ids=inputs, labels=inputs, shift_labels=labels).loss


def own_parameters(engine):
    """On this rank, before ZeRO."""
    return sum(getattr(tensor, "ds_numel", tensor.numel()) for tensor in engine.module.parameters())


def unsplit_losses(folder, batches, clip):
    model = build(folder)
    optimizer = adam(model.parameters())
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def log_collectives(log):
    """Adds the name and the bytes an element of each collective that carries more than a few numbers."""
    backend = deepspeed.comm.comm.cdb

    def logged(name, call):
        def run(*args, **kwargs):
            tensor = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
            if tensor.numel() > 16:
                log.append((name, tensor.element_size()))
            return call(*args, **kwargs)

        return run

    for name in ("all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor"):
        setattr(backend, name, logged(name, getattr(backend, name)))


def train(request):
    folder, config = Path(request["folder"]), request["config"]
    batches = torch.load(folder / "weights.pt")["tokens"].chunk(request["steps"])
    engine, *_ = deepspeed.initialize(model=build(folder), optimizer=adam_for_experts, config=config)
    tp = config.get("tensor_parallel", {}).get("autotp_size", 1)
    dp = request["world_size"] // tp
    losses, collectives, in_steps = [], [], []
    log_collectives(collectives)
    for batch in batches:
        own = batch.chunk(dp)[torch.distributed.get_rank() // tp]
        total = torch.zeros(())
        micro_batches = own.split(engine.train_micro_batch_size_per_gpu())
        assert len(micro_batches) == engine.gradient_accumulation_steps()
        for tokens in micro_batches:
            loss = loss_of(engine, tokens)
            engine.backward(loss)
            before_step = len(collectives)
            engine.step()
            in_steps += collectives[before_step:]
            total += loss.detach() / len(micro_batches)
        torch.distributed.all_reduce(total)
        losses.append(total.item() / request["world_size"])
    unsplit = list(unsplit_losses(folder, batches, engine.gradient_clipping()))
    traffic = {"collectives": sorted(set(collectives)), "in_steps": sorted(set(in_steps))}
    return {"losses": losses, "unsplit": unsplit, "parameters": own_parameters(engine)} | traffic


cpu_ranks.serve(train)
