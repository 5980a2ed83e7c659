"""What Mamba and the gated delta rule hold for a token, tensor by tensor as their kernels' source has it."""

import pytest

from planner import catalog
from simulator.layers import recurrent
from simulator.layers.shard import Shard
from simulator.spec import Job, Model

TOKENS = 256
SHAPE = {"layers": 1, "hidden": 2048, "ffn_hidden": 4096, "heads": 16, "vocab": 1024}
MAMBA = {"layer_pattern": ["mamba"], "mamba": {"heads": 64, "head_dim": 64, "state_dim": 128, "groups": 8}}
DELTA = {"key_heads": 16, "value_heads": 32, "key_head_dim": 128, "value_head_dim": 128}  # Qwen3-Next's
INNER = 4096


def mixer(build, shape, framework, job=None, **split):
    whole_job = Job(seq_len=TOKENS, global_batch=1, **job or {})
    shard = Shard(Model.parse(SHAPE | shape), whole_job, catalog.framework(framework), TOKENS, **split)
    return {op.name.partition("_")[2]: op for op in build(shard)}


def saved_bytes(ops):
    return sum(ops[name].saved_bytes for name in ("conv", "scan", "gate", "out")) / TOKENS


def delta_bytes(framework, job=None):
    shape = {"layer_pattern": ["linear+mlp"], "linear_attention": DELTA}
    return saved_bytes(mixer(recurrent.linear_attention, shape, framework, job))


@pytest.mark.parametrize(("framework", "inner_tensors"), [("megatron", 3), ("transformers", 1)])
def test_mamba_saves_its_projection_and_the_input_of_each_kernel_after_the_scan(framework, inner_tensors):
    zxbcdt = 2 * INNER + 2 * 8 * 128 + 64
    assert saved_bytes(mixer(recurrent.mamba, MAMBA, framework)) == 2 * (zxbcdt + inner_tensors * INNER)


@pytest.mark.parametrize(("framework", "out_recompute"), [("megatron", 0), ("transformers", INNER)])
def test_the_backward_of_mamba_holds_its_states_and_their_gradients_in_two_precisions(framework, out_recompute):
    dzxbcdt, xbc_conv, dxbc, douts = 10304, 6144, 6144, 2 * INNER
    states = 64 * 64 * 128 * (TOKENS // 128)  # heads, head_dim, state_dim, chunks
    expected = 2 * TOKENS * (dzxbcdt + xbc_conv + dxbc + douts + out_recompute) + (4 + 4 + 2 + 2) * states
    assert mixer(recurrent.mamba, MAMBA, framework)["scan"].temp_bytes == expected


def test_each_of_more_ranks_than_groups_gets_a_whole_group_for_the_whole_sequence():
    ops = mixer(recurrent.mamba, MAMBA, "megatron", tp=4, cp=8)
    assert ops["conv"].saved_bytes == 2 * TOKENS * (2 * INNER / 32 + 2 * 128 + 64 / 32)
    unsplit = mixer(recurrent.mamba, MAMBA, "megatron", tp=4)
    assert [op.parameters for op in ops.values()] == [op.parameters for op in unsplit.values()]


def test_the_gated_delta_net_of_megatron():
    projection, normed, repeated, values, solve = 12352, 4096, 8192, INNER, 32 * 64
    norm_in_and_out, gate, output = 2 * INNER, INNER, INNER
    expected = projection + normed + repeated + values + solve + norm_in_and_out + gate + output
    assert delta_bytes("megatron") == 2 * expected


def test_the_gated_delta_net_of_hugging_face_norms_in_fp32():
    conv_input, normed, values, solve, output = 8192, 4096, INNER, 32 * 64, INNER
    around_the_norm = 2 * (conv_input + normed + values + solve + output)
    assert delta_bytes("transformers") == around_the_norm + (4 + 2 + 2 + 4 + 4) * INNER
    assert delta_bytes("transformers", job={"compile": True}) == around_the_norm + (2 + 2 + 2) * INNER
