"""What each kind of parallelism sends, and how much of it overlap hides, worked out by hand."""

import random
from statistics import mean, pstdev

import pytest
from pytest import approx

from simulator.cost.waits import attention_spread
from simulator.spec import Job

LINK = 100e9
NIC = 10e9
HIDDEN_BYTES = 2 * 2048 * 1024
PARAMETERS = 4 * 1024**2 + 3 * 1024 * 4096 + 2 * 1024  # of a layer
MOE = {"moe": {"experts": 64, "top_k": 4, "expert_ffn_hidden": 1024}}


def experts(ideal, ep=8, model=MOE, **settings):
    return ideal(model, **{"gpus": ep, "global_batch": ep, "ep": ep, "moe_routing": "balanced"} | settings)


def test_tp_all_reduces_twice_in_each_direction(ideal):
    priced = ideal(gpus=4, tp=4, sequence_parallel=False, tp_exposed=1)
    assert (priced.forward.tp, priced.backward.tp) == approx([2 * 2 * HIDDEN_BYTES * 3 / 4 / LINK] * 2)


def test_sequence_parallelism_gathers_each_input_again_for_its_weights_gradient(ideal):
    one_s = HIDDEN_BYTES * 3 / 4 / LINK
    priced = ideal(gpus=4, tp=4, tp_exposed=1)
    assert (priced.forward.tp, priced.backward.tp) == approx((4 * one_s, 6 * one_s))


@pytest.mark.parametrize(("generation", "exposed"), [("hopper", 0.4), ("ampere", 0.7)])
def test_tp_overlap_keeps_half_its_gain_without_multicast(ideal, generation, exposed):
    priced = ideal(device={"generation": generation}, gpus=2, tp=2, overlap_tp=True, tp_exposed=0.4)
    assert priced.forward.tp == approx(exposed * 4 * HIDDEN_BYTES / 2 / LINK)


def test_tp_overlap_hides_no_more_than_the_matmul_lasts(ideal):
    down = ideal(device={"link_gb_per_s": 1}, gpus=2, tp=2, overlap_tp=True).ops["mlp_down"]
    assert down.forward_comm[0].exposed_s == approx(HIDDEN_BYTES / 2 / 1e9 - down.kernel.forward_s)


def test_transformer_engine_turns_tp_overlap_off_for_mla(ideal):
    mla = {"mla": {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128}}
    assert ideal(mla, gpus=2, tp=2, overlap_tp=True).step_s == ideal(mla, gpus=2, tp=2).step_s


@pytest.mark.parametrize(("mode", "forward", "backward"), [("ring", 6, 12), ("all_gather", 6, 12), ("a2a", 3, 3)])
def test_cp_sends_so_many_tensors_of_a_ranks_tokens(ideal, mode, forward, backward):
    """Keys and values from three other ranks, and going back their gradients too; or 3/4 of Q, K, V and the output."""
    priced = ideal(gpus=4, cp=4, cp_mode=mode, cp_exposed=1)
    tensor_s = HIDDEN_BYTES / 4 / LINK
    assert (priced.forward.cp, priced.backward.cp) == approx((forward * tensor_s, backward * tensor_s))


def test_a_ring_between_nodes_hides_behind_attention(ideal):
    priced = ideal(gpus=16, tp=8, cp=2, seq_len=2**16, cp_exposed=0.25)
    assert priced.forward.cp == approx(0.25 * 2 * 2 * 2**15 * 128 / NIC)


@pytest.mark.parametrize(("ep", "leaving_s"), [(8, 7 / 8 / LINK), (32, 3 / 4 / NIC)])
def test_the_plain_exchange_sends_every_copy_out_and_back(ideal, ep, leaving_s):
    priced = experts(ideal, ep)
    assert (priced.forward.ep, priced.backward.ep) == approx([2 * 4 * HIDDEN_BYTES * leaving_s] * 2)


@pytest.mark.parametrize("dispatcher", ["deepep", "hybridep"])
def test_a_fused_dispatcher_sends_one_copy_to_a_node(ideal, dispatcher):
    other_nodes_reached = 3 * (1 - 0.75**4)
    priced = experts(ideal, 32, moe_dispatcher=dispatcher)
    assert priced.forward.ep == approx(2 * other_nodes_reached * HIDDEN_BYTES / NIC)


def test_node_limited_routing_sends_fewer(ideal):
    one_node = {"moe": MOE["moe"] | {"groups": 4, "top_groups": 1}}
    assert experts(ideal, 32, one_node, moe_dispatcher="deepep").forward.ep == approx(2 * 0.75 * HIDDEN_BYTES / NIC)


def test_fp8_dispatch_halves_only_the_way_to_the_experts(ideal):
    wide = experts(ideal, moe_dispatcher="deepep")
    narrow = experts(ideal, moe_dispatcher="deepep", precision="fp8", fp8_dispatch=True)
    share = (1 + 132 / 256) / 2
    assert (narrow.forward.ep, narrow.backward.ep) == approx((share * wide.forward.ep, share * wide.backward.ep))


def test_over_efa_the_host_posts_each_token(ideal):
    proxy = {"moe_dispatcher": "deepep", "proxy_latency_s": 1e-3, "proxy_message_s": 1e-6}
    messages = 2048 * (1 - 0.5**4)
    assert experts(ideal, 16, network="efa", **proxy).forward.ep == approx(2 * (1e-3 + 1e-6 * messages))
    assert experts(ideal, 16, **proxy).forward.ep == approx(2 * messages * 2 * 1024 / NIC)


def test_etp_gathers_the_routed_rows_and_scatters_the_results(ideal):
    assert experts(ideal, 2, gpus=4, global_batch=4, etp=2).forward.tp == approx(2 * 4 * HIDDEN_BYTES / LINK)


@pytest.mark.parametrize(("dispatcher", "passes"), [("alltoall", 3), ("deepep", 1.5), ("hybridep", 1)])
def test_sorting_passes_over_the_routed_rows(ideal, dispatcher, passes):
    kernel = experts(ideal, moe_dispatcher=dispatcher, permute_factor=2).ops["dispatch"].kernel
    assert kernel.forward_s == approx(2 * (1 + 4 * passes) * HIDDEN_BYTES / 1e12)


def test_all_wait_for_the_busiest_ranks_experts_and_traffic(ideal):
    even = experts(ideal)
    uneven = experts(ideal, moe_routing="dropless", expert_load_spread=0.8)
    skew = 1.424 * 0.8 / 8**0.5
    routed = ("dispatch", "experts_up", "experts_act", "experts_down", "combine")
    assert even.forward.imbalance == 0
    assert uneven.forward.imbalance == approx(skew * sum(even.ops[name].kernel.forward_s for name in routed), rel=0.01)
    assert uneven.forward.ep == approx((1 + skew) * even.forward.ep, rel=0.01)


@pytest.mark.parametrize(("pp", "micro_batches", "paired"), [(1, 1, 0), (1, 4, 3 / 4), (2, 4, 1 / 2), (2, 16, 7 / 8)])
def test_ep_overlap_needs_a_second_micro_batch(ideal, pp, micro_batches, paired):
    layout = {"gpus": 8 * pp, "pp": pp, "vpp": pp, "global_batch": 8 * micro_batches, "ep_exposed": 0.2}
    alone = experts(ideal, **layout)
    overlapped = experts(ideal, overlap_ep=True, **layout)
    assert overlapped.forward.ep == approx((1 - 0.8 * paired) * alone.forward.ep)
    assert overlapped.backward.ep == approx((1 - 0.8 * paired) * alone.backward.ep)


def test_ep_overlap_hides_no_more_than_both_passes_kernels(ideal):
    alone = experts(ideal, 32, global_batch=64)
    overlapped = experts(ideal, 32, global_batch=64, overlap_ep=True)
    hidden_s = alone.forward.ep + alone.backward.ep - overlapped.forward.ep - overlapped.backward.ep
    assert hidden_s == approx((alone.forward.kernels_s + alone.backward.kernels_s) / 2)


@pytest.mark.parametrize(
    ("settings", "each_pass", "once"),
    [
        ({"zero": 0}, (0, 0), (8, 0)),
        ({"zero": 0, "grad_dtype": "bf16"}, (0, 0), (4, 0)),
        ({"zero": 1}, (0, 0), (4, 2)),
        ({"zero": 2}, (0, 4), (0, 2)),
        ({"zero": 3}, (2, 4), (0, 0)),
        ({"zero": 1, "framework": "nanotron"}, (0, 0), (8, 2)),
        ({"zero": 1, "precision": "fp32"}, (0, 0), (4, 4)),
        ({"zero": 1, "framework": "deepspeed"}, (0, 0), (4, 2)),
        ({"zero": 3, "framework": "deepspeed"}, (2, 2), (0, 0)),
        ({"zero": 3, "framework": "transformers"}, (2, 2), (0, 0)),
        ({"zero": 0, "framework": "transformers"}, (0, 0), (8, 0)),
        ({"zero": 2, "framework": "deepspeed", "grad_dtype": "bf16"}, (0, 4), (0, 2)),
    ],
)
def test_data_parallel_bytes_a_parameter(ideal, settings, each_pass, once):
    """Weights gathered and gradients scattered in each pass; gradients reduced and weights sent once a step."""
    state = ideal(gpus=8, global_batch=8, **settings).state
    byte_s = PARAMETERS * 7 / 8 / LINK
    found = state.gather_s, state.scatter_s, state.reduce_s, state.broadcast_s
    assert found == approx([size * byte_s for size in (*each_pass, *once)])


def test_hsdp_all_reduces_its_shards_between_the_groups(ideal):
    state = ideal(gpus=32, global_batch=32, zero=3, zero_group=8, ring_step_s=1e-5).state
    assert state.gather_s == approx(2 * PARAMETERS * 7 / 8 / LINK)
    assert state.reduce_s == approx(2 * 3 * 1e-5 + 2 * (4 * PARAMETERS / 8) * 3 / 4 / NIC)


def test_fsdp_over_hundreds_of_ranks_pays_for_each_step_of_the_ring(ideal):
    wide = {"gpus": 512, "global_batch": 512, "ring_step_s": 1e-5}
    byte_s = PARAMETERS * 511 / 512 / (8 * NIC)
    state = ideal(zero=3, **wide).state
    assert (state.gather_s, state.scatter_s) == approx((511e-5 + 2 * byte_s, 511e-5 + 4 * byte_s))
    assert ideal(zero=1, **wide).state.reduce_s == approx(4 * byte_s)


def test_fsdp_waits_for_what_outlasts_a_layer_and_for_its_exposed_share(ideal):
    def waits_s(**settings):
        priced = ideal(gpus=8, global_batch=8, zero=3, **settings)
        cost = priced.step.table.rows[0].under(-1)
        return priced, cost.forward_s - priced.forward.total_s, cost.backward_s - priced.backward.total_s

    fast, *waits = waits_s(fsdp_exposed=0.25)
    assert waits == approx([fast.state.gather_s / 4, 3 * fast.state.gather_s / 4])
    _, *waits = waits_s(overlap_dp=False)
    assert waits == approx([fast.state.gather_s, 3 * fast.state.gather_s])
    slow, *waits = waits_s(device={"link_gb_per_s": 1})
    assert waits == approx(
        [slow.state.gather_s - slow.forward.total_s, 3 * slow.state.gather_s - slow.backward.total_s]
    )


def test_the_sync_hides_only_where_the_framework_runs_it_beside_the_passes(ideal):
    def sync_s(zero=1, **settings):
        costing = ideal(gpus=8, global_batch=8, zero=zero, dp_exposed=0.25, **settings).step.costing
        return costing.tail(costing.body[0], vpp=1).sync_s / (PARAMETERS * 7 / 8 / LINK)

    assert sync_s() == approx(6 / 4)
    assert sync_s(overlap_dp=False) == approx(6)
    assert sync_s(framework="nanotron") == approx(8 / 4 + 2)
    assert sync_s(framework="deepspeed") == approx(4 + 2)
    assert sync_s(framework="deepspeed", grad_dtype="bf16") == approx(4 / 4 + 2)
    assert sync_s(framework="deepspeed", optimizer_offload=True) == approx(4 / 4 + 2)
    assert sync_s(framework="deepspeed", grad_dtype="bf16", zero=0, overlap_dp=True) == approx(4)


@pytest.mark.parametrize(
    ("zero", "grad_dtype", "moved"), [(3, "fp32", 8), (3, "bf16", 4), (2, "bf16", 4), (2, "fp32", 0)]
)
def test_deepspeed_fetches_and_returns_an_offloaded_sum_of_gradients_in_each_backward(ideal, zero, grad_dtype, moved):
    settings = {"framework": "deepspeed", "zero": zero, "grad_dtype": grad_dtype, "optimizer_offload": True}
    assert ideal(global_batch=4, **settings).state.scatter_s == approx(moved * PARAMETERS / (0.8 * 10e9))
    assert ideal(global_batch=1, **settings).state.scatter_s == 0


def test_a_hop_takes_the_link_the_network_or_the_way_between_pods(ideal):
    pods = {"pod_gpus": 16, "pod_oversubscription": 5}
    hops_s = ideal({"layers": 8}, gpus=32, pp=8, global_batch=32, **pods).step.table.hops_s
    rates = LINK, NIC, LINK, NIC / 5, LINK, NIC, LINK
    assert hops_s == approx([HIDDEN_BYTES / rate for rate in rates])


@pytest.mark.parametrize(("sequence_parallel", "share"), [(True, 1 / 4), (False, 1)])
def test_megatrons_tp_ranks_share_a_hop_only_under_sequence_parallelism(ideal, sequence_parallel, share):
    """As in its `get_tensor_shapes`."""
    priced = ideal(gpus=8, tp=4, pp=2, global_batch=2, sequence_parallel=sequence_parallel)
    assert priced.step.costing.hop_bytes() == share * HIDDEN_BYTES


def test_the_ends_of_a_pipeline_all_reduce_a_tied_embedding(ideal):
    table = ideal({"tied_embeddings": True}, gpus=16, pp=2, global_batch=16).step.table
    assert table.step_s == approx(4 * 1024 * 1024 / NIC)


def test_offloaded_activations_go_out_and_come_back(ideal):
    priced = ideal(activation_offload=True, device={"host_gb_per_s": 1})
    cost = priced.step.table.rows[0].under(-1)
    assert (cost.forward_s, cost.backward_s) == approx([cost.host_bytes / 0.8e9] * 2)
    priced = ideal(activation_offload=True, device={"host_gb_per_s": 1000}, offload_exposed=0.5)
    assert priced.causes["offload"] == approx(4 * cost.host_bytes / 0.8e12)


def test_offloaded_weights_are_fetched_for_each_pass(ideal):
    state = ideal(framework="fsdp", gpus=2, global_batch=2, zero=3, weight_offload=True).state
    assert state.gather_s == approx(PARAMETERS / LINK + PARAMETERS / 8e9)


def test_the_spread_of_packed_attention_is_that_of_drawn_documents():
    draw = random.Random(0)
    works = []
    for _ in range(1500):
        left, work = 2**16, 0
        while left:
            length = min(left, 1 + int(draw.expovariate(1 / 1024)))  # the token-weighted mean is twice the plain one
            left, work = left - length, work + length**2
        works.append(work)
    job = Job(seq_len=2**16, global_batch=1, document_tokens=2048)
    assert attention_spread(job, 1) == approx(pstdev(works) / mean(works), rel=0.1)
    assert attention_spread(job, 4) == approx(attention_spread(job, 1) / 2)
    assert attention_spread(job.replace(document_tokens=2**17), 1) == 0


@pytest.mark.parametrize(
    ("layout", "deviations"),
    [
        ({"global_batch": 16}, 0),
        ({"gpus": 4, "pp": 4, "global_batch": 16}, 1.029),
        ({"gpus": 4, "zero": 3, "global_batch": 64}, 1.029),
        ({"gpus": 4, "zero": 1, "global_batch": 64}, 1.029 / 4),
    ],
)
def test_ranks_in_step_wait_for_the_longest_documents(ideal, layout, deviations):
    """The largest of four draws lies 1.029 deviations up. Replicas that meet once a step average 16 micro-batches."""
    priced = ideal(document_tokens=512, **layout)
    spread = attention_spread(priced.step.scenario.job, 1)
    for times in (priced.forward, priced.backward):
        assert times.imbalance == approx(deviations * spread * times.attention, rel=0.03)


def test_ep_overlap_hides_traffic_only_behind_a_share_of_the_kernels(ideal):
    slow = {"device": {"link_gb_per_s": 0.1}, "global_batch": 80}
    apart = experts(ideal, **slow)
    beside = experts(ideal, overlap_ep=True, ep_cover_share=0.5, **slow)
    hidden_s = apart.forward.ep + apart.backward.ep - beside.forward.ep - beside.backward.ep
    paired_share = 9 / 10
    assert hidden_s == approx(paired_share * 0.5 * (apart.forward.kernels_s + apart.backward.kernels_s))


@pytest.mark.parametrize(("version", "micro_batch", "copies"), [("0.2.2", 2, 4), ("0.2.2", 1, 0), ("0.4.0", 2, 0)])
def test_a_batch_major_tensor_is_copied_for_each_of_tps_collectives(ideal, version, micro_batch, copies):
    layout = {"gpus": 2, "tp": 2, "zero": 3, "global_batch": 2, "micro_batch": micro_batch}
    priced = ideal(framework="torchtitan", framework_version=version, **layout)
    copies_s = sum(each.kernel.forward_s for name, each in priced.ops.items() if name.endswith("_reorder"))
    assert copies_s == approx(copies * 2 * micro_batch * HIDDEN_BYTES / 1e12)


def test_ep_overlap_hides_nothing_of_a_recomputed_forward(ideal):
    layout = {"global_batch": 80, "recompute_layers": "all"}
    apart = experts(ideal, **layout)
    beside = experts(ideal, overlap_ep=True, **layout)
    assert beside.forward.ep < apart.forward.ep / 2
    assert beside.causes["recompute"] == approx(apart.causes["recompute"])


def test_ep_overlap_pairs_the_passes_of_an_interleaved_pipeline(ideal):
    layout = {"gpus": 16, "pp": 2, "vpp": 2, "schedule": "interleaved", "global_batch": 80}
    assert not experts(ideal, **layout).step.table.shape.pairs_passes
    assert experts(ideal, overlap_ep=True, **layout).step.table.shape.pairs_passes


def test_under_ep_overlap_half_of_a_forwards_gathers_are_not_prefetched(ideal):
    priced = experts(ideal, gpus=8, ep=4, zero=3, global_batch=80, overlap_ep=True)
    forward_s = priced.step.table.rows[-1].options[-1].forward_s
    paired_share = 9 / 10
    assert 0 < priced.state.gather_s < priced.forward.total_s
    assert forward_s - priced.forward.total_s == approx(paired_share * priced.state.gather_s / 2)


@pytest.mark.parametrize(("dispatcher", "copies"), [("alltoall", 1), ("deepep", 0), ("hybridep", 0)])
def test_megatron_copies_the_rows_of_an_all_to_all_to_pad_them_for_fp8(ideal, dispatcher, copies):
    plain, fp8 = (experts(ideal, moe_dispatcher=dispatcher, precision=precision) for precision in ("bf16", "fp8"))
    for name in ("dispatch", "combine"):
        assert fp8.ops[name].op.moved_bytes - plain.ops[name].op.moved_bytes == copies * 2 * 4 * HIDDEN_BYTES
