"""What torchtitan and the Trainer send and rerun. The counts are those that their dry runs record."""

import pytest
from pytest import approx

from simulator.cost import recompute
from simulator.cost.sharding import layer_state

LINK = 100e9
NIC = 10e9
HIDDEN_BYTES = 2 * 2048 * 1024
PARAMETERS = 4 * 1024**2 + 3 * 1024 * 4096 + 2 * 1024  # of a layer
MLA = {"mla": {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128}}
MOE = {"moe": {"experts": 64, "top_k": 4, "expert_ffn_hidden": 1024}}
NEW = {"framework": "torchtitan", "framework_version": "0.4.0", "zero": 3}
OLD = NEW | {"framework_version": "0.2.2"}
UNSTATED = {"framework": "torchtitan", "zero": 3}
TRAINER = {"framework": "transformers", "zero": 3}
ONLY_LINKS_TAKE_TIME = {"bf16_tflops": 1e12, "memory_gb_per_s": 1e12}
CP = {"gpus": 4, "cp": 4, "cp_mode": "all_gather", "cp_exposed": 1}
KV_BYTES = 2 * HIDDEN_BYTES / 4  # of one of those ranks


def totals(priced):
    return priced.step.costing.body[-1].totals


@pytest.mark.parametrize(
    ("settings", "collectives"), [(NEW, 1), (OLD, 2), (NEW | {"sequence_parallel": False}, 0)], ids=str
)
def test_per_op_reruns_only_the_all_gathers_before_what_it_reruns(ideal, settings, collectives):
    priced = ideal(device=ONLY_LINKS_TAKE_TIME, gpus=4, tp=4, **settings)
    rerun_s = recompute.selective(totals(priced), ("per_op",)).rerun_s
    assert rerun_s * LINK / (HIDDEN_BYTES * 3 / 4) == approx(collectives, abs=1e-6)


def test_the_old_deepseek_keeps_what_the_experts_exchange_and_the_old_qwen_does_not(ideal):
    def rerun_exchanges(model):
        layout = {"gpus": 4, "ep": 4, "global_batch": 4, "moe_routing": "balanced"}
        priced = ideal(model, ONLY_LINKS_TAKE_TIME, **layout, **OLD)
        return recompute.selective(totals(priced), ("per_op",)).rerun_s * LINK / (4 * HIDDEN_BYTES * 3 / 4)

    assert (rerun_exchanges(MOE | MLA), rerun_exchanges(MOE)) == approx((0, 2), abs=1e-6)


def test_flex_attention_gathers_the_keys_once_and_reduces_their_gradients_in_fp32(ideal):
    priced = ideal(**CP, **NEW)
    assert (priced.forward.cp, priced.backward.cp) == approx((3 * KV_BYTES / LINK, 2 * 3 * KV_BYTES / LINK))
    assert "ring_merge" not in priced.ops


@pytest.mark.parametrize("settings", [OLD, UNSTATED, TRAINER, OLD | {"cp_mode": "ring"}], ids=str)
def test_pytorchs_ring_sends_the_gradients_all_the_way_round_in_fp32(ideal, settings):
    priced = ideal(**CP | settings)
    assert (priced.forward.cp, priced.backward.cp) == approx((3 * KV_BYTES / LINK, (3 + 2 * 4) * KV_BYTES / LINK))


@pytest.mark.parametrize("settings", [NEW, UNSTATED], ids=str)
def test_the_gathered_keys_wait_for_the_backward_even_under_per_op(ideal, settings):
    gathered = totals(ideal(**CP, **settings))
    alone = totals(ideal(seq_len=512, **settings))
    assert gathered.saved_bytes - alone.saved_bytes == approx(3 * KV_BYTES)
    kept_bytes = [recompute.selective(each, ("per_op",)).saved_bytes for each in (gathered, alone)]
    assert kept_bytes[0] - kept_bytes[1] == approx(4 * KV_BYTES)


def test_under_cp_latent_attention_gathers_the_latents_and_projects_them_all(ideal):
    priced = ideal(MLA, **CP, **NEW)
    latent_s = 2 * 2048 * (256 + 64) * 3 / 4 / LINK
    assert (priced.forward.cp, priced.backward.cp) == approx((latent_s, 2 * latent_s))
    assert priced.ops["kv_up"].op.flops == 2 * 2048 * 256 * 8 * (64 + 128)


def test_under_tp_latent_attention_gathers_its_whole_input(ideal):
    priced = ideal({"mla": MLA["mla"] | {"q_lora_rank": 128}}, gpus=4, tp=4, **NEW)
    assert (priced.forward.tp, priced.backward.tp) == approx([4 * HIDDEN_BYTES * 3 / 4 / LINK] * 2)
    assert priced.ops["latent_down"].op.flops == 2 * 2048 * 1024 * (128 + 256 + 64)


@pytest.mark.parametrize(("settings", "forward", "backward"), [(NEW, 2, 2), (OLD, 4, 3)], ids=str)
def test_the_old_router_reads_the_tokens_of_all_tp_ranks(ideal, settings, forward, backward):
    priced = ideal(MOE, gpus=4, tp=4, ep=4, **settings)
    one_s = HIDDEN_BYTES * 3 / 4 / LINK
    assert (priced.forward.tp, priced.backward.tp) == approx((forward * one_s, backward * one_s))


@pytest.mark.parametrize(
    ("settings", "each_backward", "once"),
    [
        (NEW, (4, 0), (0, 4)),
        (OLD, (4, 4), (0, 0)),
        (UNSTATED, (4, 4), (0, 0)),
        (TRAINER, (2, 2), (0, 0)),
        (TRAINER | {"sync_each_batch": False}, (0, 0), (2, 2)),
    ],
    ids=str,
)
def test_hsdp_reduces_accumulated_gradients_so_often(ideal, settings, each_backward, once):
    """Bytes of a gradient that are reduce-scattered in a node, and that are all-reduced between two nodes."""
    state = ideal(gpus=16, zero_group=8, global_batch=64, **settings).state

    def time_s(scattered, all_reduced):
        return scattered * PARAMETERS * 7 / 8 / LINK + all_reduced * PARAMETERS / 8 / NIC

    assert (state.scatter_s, state.reduce_s) == approx((time_s(*each_backward), time_s(*once)))


@pytest.mark.parametrize("lora_rank", [0, 16])
def test_fsdp_stage_2_gathers_all_weights_before_each_forward_and_before_no_backward(ideal, lora_rank):
    state = ideal(gpus=8, global_batch=32, lora_rank=lora_rank, **TRAINER | {"zero": 2}).state
    adapters = lora_rank * (4 * 2 * 1024 + 3 * (1024 + 4096))
    assert state.gather_s == approx(2 * (PARAMETERS + adapters) * 7 / 8 / LINK)
    assert (state.regather_s, state.broadcast_s) == (0, 0)


@pytest.mark.parametrize("sync_each_batch", [True, False])
@pytest.mark.parametrize("zero", [2, 3])
def test_a_state_that_leaves_accumulation_open_is_below_both_cases(ideal, zero, sync_each_batch):
    settings = TRAINER | {"zero": zero, "sync_each_batch": sync_each_batch}
    priced = ideal(gpus=16, zero_group=8, global_batch=64, **settings)
    costing = priced.step.costing

    def state(accumulates):
        replicas = costing.replicas._replace(accumulates=accumulates)
        return layer_state(priced.step.scenario, costing.passes.network, replicas, totals(priced).parameters)

    for field in ("static_bytes", "gather_s", "regather_s", "scatter_s", "reduce_s", "broadcast_s"):
        assert getattr(state(None), field) <= min(getattr(state(known), field) for known in (False, True))


@pytest.mark.parametrize(("zero", "matrices"), [(2, 2), (3, 3)])
def test_under_deepspeeds_stage_3_recompute_reruns_the_last_matmul_too(ideal, zero, matrices):
    device = {"memory_gb_per_s": 1e12}
    priced = ideal(device=device, framework="transformers-deepspeed", gpus=8, global_batch=8, zero=zero)
    flops = 2 * 2048 * 1024 * (4 * 1024 + matrices * 4096)
    assert recompute.full(totals(priced)).rerun_s == approx(flops / 100e12 + priced.forward.attention)
