"""What real modules save around kernels that need a GPU. Each stand-in saves what its kernel's source does."""

import runpy
from pathlib import Path

import pytest

from planner import catalog
from simulator.layers import mlp, moe, recurrent
from simulator.layers.habits import with_habits
from simulator.layers.shard import Shard
from simulator.spec import Job, Model

pytestmark = pytest.mark.heavy

tiny = runpy.run_path(str(Path(__file__).parent / "tiny_models.py"))

TOKENS, HIDDEN, FFN, KEY_HEADS, HEAD_DIM = 128, 256, 704, 4, 128
SHAPE = {"layers": 1, "hidden": HIDDEN, "ffn_hidden": FFN, "heads": 4, "vocab": 512}
AFTER_THE_PROJECTION = ("_conv", "_scan", "_gate", "_out", "_act", "_steps", "_down")
SCALARS = 0.01  # the list leaves out what is saved for each head or row


def listed(build, shape, framework, frozen=False):
    job = Job(seq_len=TOKENS, global_batch=1, fused_activation=False)
    shard = Shard(Model.parse(SHAPE | shape), job, catalog.framework(framework), TOKENS, frozen=frozen)
    ops = with_habits(build(shard), shard)
    return sum(op.saved_bytes for op in ops if op.name.endswith(AFTER_THE_PROJECTION)) / TOKENS


def delta(value_heads):
    sizes = {"key_heads": KEY_HEADS, "value_heads": value_heads, "key_head_dim": HEAD_DIM, "value_head_dim": HEAD_DIM}
    return {"layer_pattern": ["linear+mlp"], "linear_attention": sizes}


def test_megatron():
    experts = {"moe": {"experts": 8, "top_k": 1, "expert_ffn_hidden": FFN}}
    cases = {
        ("gated_delta_net", KEY_HEADS, 4, HEAD_DIM): listed(recurrent.linear_attention, delta(4), "megatron"),
        ("gated_delta_net", KEY_HEADS, 12, HEAD_DIM): listed(recurrent.linear_attention, delta(12), "megatron"),
        ("unfused_glu", FFN, False): listed(mlp.mlp, {}, "megatron"),
        ("unfused_glu", FFN, True): listed(moe.experts, experts, "megatron"),
    }
    measured = tiny["ask"]("megatron_saved_bytes", list(cases), "megatron-core")
    assert list(cases.values()) == pytest.approx(measured, rel=SCALARS)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_gated_delta_net_of_transformers(monkeypatch, frozen):
    import torch
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, like, *saved):
            context.save_for_backward(*saved)
            return torch.zeros_like(like)

    def delta_rule(query, key, value, g, beta, **_):
        solve = value.new_zeros(*value.shape[:3], 64)
        return Kernel.apply(value, query.clone(), key.clone(), value.contiguous(), g, beta, solve), None

    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", delta_rule)
    monkeypatch.setattr(qwen, "causal_conv1d_fn", lambda values, *_, **__: Kernel.apply(values, values))
    config = qwen.Qwen3NextConfig(hidden_size=HIDDEN, linear_num_key_heads=KEY_HEADS, linear_num_value_heads=8)
    module = qwen.Qwen3NextGatedDeltaNet(config, 0).bfloat16().requires_grad_(not frozen)
    hidden = torch.zeros(1, TOKENS, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
    others = {tensor.untyped_storage().data_ptr() for tensor in (hidden, *module.parameters())}
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
        module(hidden)
    measured = sum(storage.nbytes() for address, storage in saved.items() if address not in others) / TOKENS
    assert listed(recurrent.linear_attention, delta(8), "transformers", frozen) == pytest.approx(measured, rel=SCALARS)
