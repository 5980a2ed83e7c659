"""Bytes of single operators, worked by hand. They seldom decide a peak, so whole predictions do not guard them."""

import pytest

from planner import catalog
from simulator.layers.attention_core import attention_core
from simulator.layers.habits import with_habits
from simulator.layers.mlp import mlp
from simulator.layers.moe import experts
from simulator.layers.shard import Shard
from simulator.spec import Job, Model

SHAPE = {"layers": 2, "hidden": 64, "ffn_hidden": 160, "heads": 4, "vocab": 1024}


def shard(shape=SHAPE, job=None, **split):
    whole_job = Job(seq_len=128, global_batch=1, **job or {})
    return Shard(Model.parse(shape), whole_job, catalog.framework("megatron"), seq_len=128, **split)


def core(**split):
    """Four heads of 16 values, which share two heads of keys and values."""
    ops = attention_core(shard(**split), keys=128, window=0, kv_heads=2, qk_dim=16, v_dim=16)
    return {op.name: op for op in ops}


def test_the_backward_of_attention_holds_a_gradient_of_the_output_queries_keys_and_values():
    assert core()["attention"].temp_bytes == 2 * 128 * (64 + 64 + 32 + 32)


def test_gathered_keys_and_values_of_the_whole_sequence_are_read_and_written_to_put_them_in_order():
    reorder = core(cp=4, cp_mode="all_gather")["cp_reorder"]
    assert reorder.moved_bytes == 2 * (2 * 128 * (32 + 32))


def test_an_adapter_with_dropout_saves_its_dropped_input_a_mask_and_its_narrow_middle():
    adapted = shard(job={"lora_rank": 8, "lora_dropout": 0.1}, lora_rank=8)
    matmul = adapted.linear("out", 64, 64, "row")
    assert matmul.saved_bytes == 128 * (2 * 64 + 64 + 2 * 8)


def test_the_backward_of_a_grouped_matmul_holds_the_gradients_of_its_input_and_output():
    sparse = shard(SHAPE | {"moe": {"experts": 8, "top_k": 2, "expert_ffn_hidden": 48}})
    up, down = (op for op in experts(sparse) if op.parameters)
    assert up.temp_bytes == 2 * (2 * 128) * (64 + 2 * 48)
    assert down.temp_bytes == 2 * (2 * 128) * (48 + 64)


EXPERTS = {"moe": {"experts": 8, "top_k": 1, "expert_ffn_hidden": 160}}


@pytest.mark.parametrize(
    ("build", "shape", "is_fused", "widths"),
    [
        (mlp, SHAPE, True, 2),
        (mlp, SHAPE, False, 4),  # both halves, the activated gate, and the other half plus its offset
        (experts, SHAPE | EXPERTS, True, 2),
        (experts, SHAPE | EXPERTS, False, 5),  # and their product, which the probabilities scale
        (mlp, SHAPE | {"gated_mlp": False}, True, 1),
        (experts, SHAPE | EXPERTS | {"gated_mlp": False}, True, 2),
    ],
)
def test_the_widths_that_megatron_saves_for_an_activation(build, shape, is_fused, widths):
    rank = shard(shape, {"fused_activation": is_fused})
    ops = [op for op in with_habits(build(rank), rank) if "_act" in op.name]
    assert sum(op.saved_bytes for op in ops) == widths * 2 * 128 * 160


def test_recomputing_the_unfused_activation_of_experts_keeps_only_its_input():
    rank = shard(SHAPE | EXPERTS, {"fused_activation": False})
    ops = [op for op in with_habits(experts(rank), rank) if "_act" in op.name and "moe_act" not in op.dropped_by]
    assert sum(op.saved_bytes for op in ops) == 2 * 2 * 128 * 160
