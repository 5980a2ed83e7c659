"""The trace, the memory files and the explanation are read back, and held against the estimate."""

import json
import pickle
import random
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from planner.inputs.loading import complete, gather
from planner.plan import Calibration
from planner.report.explanation import explain, explanation_text
from planner.report.views.simulation import write_simulation
from planner.scenarios import priced
from simulator.spec import GIB

SEEDS = [*range(72), 415, 547]  # the last two pair their passes under EP overlap
SCHEDULES = ["1f1b", "interleaved", "gpipe", "zb-h1", "zbv", "dualpipev"]
MODULES = ["core_attn", "layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "per_op", "shared_experts"]


def random_plan(seed):
    draw = random.Random(seed)
    pick = lambda *values: draw.choice(values)  # noqa: E731
    some = lambda share: draw.random() < share  # noqa: E731
    model = {"layers": draw.randint(2, 7), "hidden": pick(512, 4096), "ffn_hidden": pick(2048, 16384), "heads": 8}
    model |= {"kv_heads": pick(1, 8), "vocab": pick(1000, 128000), "tied_embeddings": some(0.3), "dropout": some(0.2)}
    if some(0.4):
        model["moe"] = {"experts": 8, "top_k": 2, "expert_ffn_hidden": 1024, "shared_ffn_hidden": pick(0, 1024)}
        model["moe"]["dense_layers"] = pick(0, 1)
    if some(0.2):
        model["mla"] = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
    model["mtp_layers"] = int(some(0.25))
    if some(0.25):
        tower = {"layers": 2, "hidden": 512, "ffn_hidden": 2048, "heads": 8, "tokens": 1024, "input_width": 588}
        model["encoders"] = [tower | {"frozen": some(0.5)}]
    if some(0.1):
        model["mamba"] = {"heads": 8, "head_dim": 64, "state_dim": 64}
        model["measured_layers"] = [
            {"name": "own", "tokens": 4096, "forward_s": 1e-3, "backward_s": 2e-3, "saved_bytes": 1e8}
        ]
        model["layer_pattern"] = ["mamba", "attention+mlp", "own"]
    schedule = SCHEDULES[seed % len(SCHEDULES)]
    vpp = pick(2, 3) if schedule == "interleaved" else 2 if schedule in ("zbv", "dualpipev") else 1
    strategy = {"tp": pick(1, 2), "cp": pick(1, 1, 2), "pp": pick(1, 2, 2, 3, 4), "dp": pick(2, 4, 16), "vpp": vpp}
    strategy |= {"schedule": schedule, "zero": pick(0, 1, 2, 3), "cp_mode": pick("ring", "a2a", "all_gather")}
    strategy |= {name: some(0.5) for name in ("sequence_parallel", "overlap_dp", "overlap_tp")}
    strategy |= {"recompute_layers": pick(0, 0, 1, "all"), "recompute_modules": draw.sample(MODULES, pick(0, 1, 3))}
    if "moe" in model:
        strategy |= {"ep": 2, "etp": pick(1, strategy["tp"]), "overlap_ep": some(0.5)}
    if some(0.5):  # uneven stages, some of them empty
        owners = Counter(draw.choices(stages := range(strategy["pp"] * vpp), k=model["layers"]))
        strategy["layers_per_stage"] = [owners[stage] for stage in stages]
    job = {"seq_len": pick(512, 8192), "global_batch": strategy["dp"] * pick(1, 2, 5, 12, 45)}
    job |= {"attention": pick("flash", "flash", "unfused"), "grad_dtype": pick("fp32", "bf16")}
    job |= {"precision": pick("bf16", "fp8"), "fused_cross_entropy": some(0.5), "cross_entropy_chunks": pick(1, 1, 4)}
    job |= {"activation_offload": some(0.2), "optimizer_offload": some(0.15), "lora_rank": 8 * some(0.1)}
    values = {"model": model, "job": job, "strategy": strategy, "cluster": {"device": "h100-sxm"}}
    plan = complete(gather(values | {"framework": pick("megatron", "torchtitan", "deepspeed")}, {}))
    if some(0.3):
        factors = {"time_scale": 1.3, "memory_scale": 1.1}
        plan = plan.replace(calibration=Calibration(device="h100-sxm", factors=factors))
    return priced(plan)


@pytest.fixture(scope="module", params=SEEDS)
def views(request, tmp_path_factory):
    plan, folder = random_plan(request.param), tmp_path_factory.mktemp("views")
    summary = write_simulation(plan, folder, micro_batches=random.Random(request.param).choice([1, 2, 2]))
    trace, snapshot, result = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("tracing_logs", "simu_memory_snapshot", "simu_memory_result")
    )
    torch = pickle.loads((folder / "simu_memory_viz_snapshot.pickle").read_bytes())
    return plan, summary, trace["traceEvents"], snapshot, result, torch


def slices(events):
    return [event for event in events if event["ph"] == "X"]


def test_every_rank_ends_at_the_step_time(views):
    plan, summary, events, *_ = views
    ends = defaultdict(float)
    for event in slices(events):
        ends[event["pid"]] = max(ends[event["pid"]], event["ts"] + event["dur"])
    assert list(ends.values()) == pytest.approx([1e6 * plan.predicted.step_time_s] * plan.strategy.pp, rel=0.005)
    assert summary.duration_s == pytest.approx(max(ends.values()) / 1e6, abs=1e-6)
    assert summary.slices == len(slices(events))


def test_slices_of_a_lane_nest(views):
    """A viewer drops or misplaces a slice that partly overlaps another."""
    open_ends = defaultdict(list)
    for event in sorted(slices(views[2]), key=lambda event: (event["ts"], -event["dur"])):
        stack, end = open_ends[event["pid"], event["tid"]], event["ts"] + event["dur"]
        while stack and stack[-1][0] <= event["ts"]:
            stack.pop()
        assert event["ts"] >= 0 and event["dur"] >= 0
        assert not stack or (end <= stack[-1][0] and stack[-1][1] == "scope"), event
        stack.append((end, event["args"]["stream_type"]))


def test_compute_and_waits_fill_each_rank_s_time(views):
    _, summary, events, *_ = views
    spans = defaultdict(list)
    for event in slices(events):
        coarse = event["args"].get("microbatch", 0) >= summary.detailed_micro_batches
        if event["args"]["stream_type"] in (("scope",) if coarse else ("compute", "wait")):
            spans[event["pid"]].append((event["ts"], event["ts"] + event["dur"]))
    for own in spans.values():
        for (_, end), (start, _) in pairwise([(0, 0), *sorted(own)]):
            assert 0 <= start - end < 1


def test_memory_peaks_where_the_estimate_does(views):
    plan, summary, events, snapshot, result, _ = views
    expected = [rank.allocated_gib * GIB for rank in plan.predicted.memory_by_rank]
    rows, counters = defaultdict(list), defaultdict(int)
    for row in snapshot["events"]:
        assert row["allocated_bytes"] == row["static_bytes"] + row["cached_bytes"] + row["temp_bytes"]
        assert min(row["cached_bytes"], row["temp_bytes"]) >= 0
        rows[row["rank"]].append(row)
    for event in events:
        if event["ph"] == "C":
            counters[event["pid"]] = max(counters[event["pid"]], event["args"]["allocated_bytes"])
    peaks = {rank: max(row["allocated_bytes"] for row in own) for rank, own in rows.items()}
    assert list(peaks.values()) == pytest.approx(expected, rel=1e-6)
    assert peaks == counters == result["peak_allocated_bytes_by_rank"]
    assert summary.peak_allocated_gib == pytest.approx(plan.predicted.peak_allocated_gib)
    for rank, own in rows.items():
        assert all(a["ts_us"] <= b["ts_us"] for a, b in pairwise(own))
        assert own[-1]["allocated_bytes"] == result["static_allocated_bytes_by_rank"][rank]


def test_each_saved_activation_is_freed_once(views):
    tokens = defaultdict(list)
    for row in views[3]["cache_tokens"]:
        tokens[row["token_id"]].append(row)
    assert tokens
    for saved, freed in tokens.values():
        assert saved["action"] == "alloc" and saved["size_bytes"] > 0
        assert freed.pop("free_ts_us") >= saved["alloc_ts_us"]
        assert freed == saved | {"action": "free"}


def test_live_blocks_never_share_an_address(views):
    *_, result, torch = views
    expected = result["peak_allocated_bytes_by_rank"].values()
    for segment, trace, peak in zip(torch["segments"], torch["device_traces"], expected, strict=True):
        live, most = {}, 0
        for event in trace:
            start, end = event["addr"], event["addr"] + event["size"]
            if event["action"] == "alloc":
                assert segment["address"] <= start and end <= segment["address"] + segment["total_size"]
                assert all(end <= other or other + size <= start for other, size in live.items())
                live[start] = event["size"]
                most = max(most, sum(live.values()))
            elif event["action"] == "free_completed":
                assert live.pop(start) == event["size"]
        assert most == peak
        assert live == {b["address"]: b["size"] for b in segment["blocks"] if b["state"] == "active_allocated"}
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"] < 2 * peak


def test_arrows_run_from_a_send_to_the_receive_that_a_pass_waits_for(views):
    events = views[2]
    hops, starts, arrows = defaultdict(list), {}, defaultdict(dict)
    for event in slices(events):
        args = event["args"]
        if args.get("group") == "pp":
            hops[event["pid"], event["tid"]].append(event)
        elif len(args["call_stack"]) == 3 and event["name"] == f"{args['phase']} {args.get('microbatch')}":
            starts[args["phase"], args["stage"], args["microbatch"]] = event
    for event in events:
        if event["ph"] in "sf":
            [bound] = [hop for hop in hops[event["pid"], event["tid"]] if 0 < event["ts"] - hop["ts"] < hop["dur"]]
            arrows[event["id"]][event["ph"]] = bound
    assert 2 * len(arrows) == sum(map(len, hops.values()))
    assert bool(arrows) == (views[0].strategy.pp > 1)
    for ends in arrows.values():
        send, receive = ends["s"], ends["f"]
        made, fed = (
            starts[hop["args"]["phase"], hop["args"]["stage"], hop["args"]["microbatch"]] for hop in (send, receive)
        )
        assert (send["args"]["peer"], receive["args"]["peer"]) == (receive["pid"], send["pid"])
        made_us = made["ts"] + made["dur"]
        if views[0].strategy.overlap_ep and send["args"]["phase"] == "backward":  # it may wait for a paired forward
            forwards = (one for (phase, *_), one in starts.items() if phase == "forward" and one["pid"] == made["pid"])
            assert send["ts"] in {made_us, *(one["ts"] + one["dur"] for one in forwards if one["ts"] == made_us)}
        else:
            assert send["ts"] == made_us
        assert send["ts"] < send["ts"] + send["dur"] == receive["ts"] <= fed["ts"]


def test_the_explanation_adds_up_to_the_estimate(views):
    plan = views[0]
    data = explain(plan)
    memory, kinds = data["memory"], {}
    for kind in memory["layer_kinds"]:
        kinds[kind["kind"], *kind["recompute"]] = kind
    for rank, predicted in zip(memory["ranks"], plan.predicted.memory_by_rank, strict=True):
        total, stages = Counter(), [memory["stages"][stage] for stage in rank["stages"]]
        for stage in stages:
            for layers in stage["layers"]:
                for op in kinds[layers["kind"], *layers["recompute"]]["operators"]:
                    total["static"] += layers["count"] * (
                        op["weight_bytes"] + op["gradient_bytes"] + op["optimizer_bytes"]
                    )
                    total["saved"] += layers["count"] * stage["in_flight"] * op["saved_bytes"]
        static_gib = predicted.weights_gib + predicted.gradients_gib + predicted.optimizer_gib
        assert [total["static"] / GIB, total["saved"] / GIB] == pytest.approx(
            [static_gib, predicted.activations_gib], abs=1e-5
        )
        assert rank["needed_bytes"] / GIB == pytest.approx(predicted.needed_gib)
    assert sum(data["compute"]["time_by_cause_s"].values()) == pytest.approx(plan.predicted.step_time_s)
    assert json.loads(json.dumps(data)) == data
    assert "Each recompute switch alone" in explanation_text(data)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_slices_add_up_to_the_time_by_cause(seed, tmp_path):
    plan = random_plan(seed)
    plan = priced(plan.replace(job=plan.job.replace(global_batch=2 * plan.strategy.dp)))
    write_simulation(plan, tmp_path)
    kernels = {
        "measured": "matmul",
        "scores": "attention",
        "scan": "elementwise",
        "loss": "elementwise",
        "permute": "elementwise",
        "counted": "elementwise",
    }
    times = Counter()
    for event in slices(json.loads((tmp_path / "tracing_logs.json").read_text())["traceEvents"]):
        args = event["args"]
        if args["stream_type"] in ("compute", "wait") and args["phase"] != "optimizer":
            cause = kernels.get(args["kernel"], args["kernel"]) if "kernel" in args else args["base_name"]
            times["recompute" if args["phase"] == "recompute" else cause] += event["dur"] / 1e6 / plan.strategy.pp
    expected = plan.predicted.time_by_cause_s
    for cause in {*times, *expected} - {"dp", "optimizer"}:  # the estimate takes those from the slowest rank
        assert times[cause] == pytest.approx(
            expected.get(cause, 0), rel=0.005, abs=2e-4 * plan.predicted.step_time_s
        ), cause
