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
    logits = model(input_ids=tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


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


def train(request):
    folder, config = Path(request["folder"]), request["config"]
    batches = torch.load(folder / "weights.pt")["tokens"].chunk(request["steps"])
    engine, *_ = deepspeed.initialize(model=build(folder), optimizer=adam_for_experts, config=config)
    tp = config.get("tensor_parallel", {}).get("autotp_size", 1)
    dp = request["world_size"] // tp
    losses = []
    for batch in batches:
        own = batch.chunk(dp)[torch.distributed.get_rank() // tp]
        total = torch.zeros(())
        micro_batches = own.split(engine.train_micro_batch_size_per_gpu())
        assert len(micro_batches) == engine.gradient_accumulation_steps()
        for tokens in micro_batches:
            loss = loss_of(engine, tokens)
            engine.backward(loss)
            engine.step()
            total += loss.detach() / len(micro_batches)
        torch.distributed.all_reduce(total)
        losses.append(total.item() / request["world_size"])
    return {"losses": losses, "unsplit": list(unsplit_losses(folder, batches, engine.gradient_clipping()))}


cpu_ranks.serve(train)
