import json
import random
from statistics import median

import pytest

from planner.evidence.traces.compare import Comparer, _against_the_rest
from planner.evidence.traces.layer_times import measured_table
from planner.evidence.traces.predicted import predict
from planner.evidence.traces.reading import measure
from planner.inputs.loading import complete, gather
from planner.scenarios import scenario_of
from simulator.cost.table import durations, split_of, stage_runs
from simulator.soundness import checked_strategy
from simulator.step.estimate import Step

SAMPLE_RUN = ["--device", "rtx-4090", "--gpus", 4, "--pp", 4, "--vpp", 4, "--micro-batch", 2, "--global-batch", 16]


def traced(synthetic, **by_rank):
    for name, options in {"d0p0": {}, "d0p1": {}, **by_rank}.items():
        records = synthetic.rank_records(int(name[3]), **options)
        path = synthetic.write(f"run/benchmark-data-{name[1]}-pipeline-{name[3]}-tensor-0.json", records)
    return path.parent


def step_of(path, **settings):
    plan = complete(gather([str(path)], settings))
    return Step(scenario_of(plan), checked_strategy(scenario_of(plan), plan.chosen))


def measured(row):
    return {name: pair["measured_s"] for name, pair in row["times"].items()}


@pytest.mark.parametrize(
    ("tag", "step_ms", "forward_ms", "backward_ms"),
    [
        ("pp", 715.95, [3.56, 3.06, 3.19, 4.08], [7.16, 6.54, 7.16, 7.23]),
        ("app", 1341.34, [4.88, 3.71, 3.70, 4.03], [7.41, 7.21, 7.25, 7.56]),
    ],
)
def test_the_samples_known_medians(cli, shared, synthetic, tag, step_ms, forward_ms, backward_ms):
    folder = shared / "samples/megatron-trace" / f"data-1-pipeline-4-tensor-1-{tag}"
    found = cli("trace", "compare", synthetic.plan(model={"layers": 16}), folder, *SAMPLE_RUN, "--json").json()
    assert 1e3 * found["step"]["measured_s"] == pytest.approx(step_ms, abs=0.01)
    for name, expected in (("forward", forward_ms), ("backward", backward_ms)):
        times_ms = [1e3 * row["passes"][name]["measured_s"] for row in found["pipeline_ranks"]]
        assert times_ms == pytest.approx(expected, abs=0.006)
    assert len(found["stages"]) == 16


def test_a_folder_and_its_merged_trace(cli, synthetic, tmp_path):
    folder = traced(synthetic, d0p1={"backward_ms": 25})
    cli("trace", "merge", folder, "-o", tmp_path / "merged.json")
    for trace, step_s in ((folder, 0.1), (tmp_path / "merged.json", 0.102)):  # the second includes the pad
        found = cli("trace", "compare", synthetic.plan(), trace, "--json").json()
        expected = {"forward": 0.02, "backward": 0.05, "optimizer": None, "communication": None, "step": step_s}
        assert measured(found["pipeline_ranks"][1]) == pytest.approx(expected | {"idle": step_s - 0.07})
    text = cli("trace", "compare", synthetic.plan(), folder).out
    assert "Largest difference: backward on pipeline rank 1" in text and "longer than predicted" in text


def test_both_timelines_are_in_one_trace(cli, synthetic, tmp_path):
    found = cli("trace", "compare", synthetic.plan(), traced(synthetic), "-o", tmp_path / "both.json", "--json").json()
    events = json.loads((tmp_path / "both.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert len(names) == 4
    for side in ("measured", "predicted"):
        (pid,) = (pid for pid, name in names.items() if name.startswith(f"pipeline rank 1, {side}"))
        forward_us = sum(event["dur"] for event in events if (event["pid"], event["name"]) == (pid, "forward"))
        assert forward_us / 1e6 == pytest.approx(found["pipeline_ranks"][1]["times"]["forward"][f"{side}_s"], rel=1e-4)


def test_a_slow_replica_is_named(cli, synthetic):
    folder = traced(synthetic, d1p0={}, d1p1={"forward_ms": 13, "backward_ms": 26})
    found = cli("trace", "compare", synthetic.plan(), folder, "--gpus", 4, "--global-batch", 4, "--json").json()
    slow = {"rank": "pid 3, tid 0", "pipeline_rank": 1, "slowdown": pytest.approx(1.3), "against": "peers"}
    assert found["stragglers"] == [slow]


def test_a_slow_stage_without_peers_is_named(cli, synthetic):
    folder = traced(synthetic, d0p0={"forward_ms": 40, "backward_ms": 80, "step_ms": 300})
    assert "Straggler: pid 0, tid 0" in cli("trace", "compare", synthetic.plan(), folder).out


def test_the_median_of_the_rest_against_brute_force():
    chance = random.Random(0)
    for _ in range(200):
        values = [chance.randint(1, 6) for _ in range(chance.randint(2, 7))]
        assert _against_the_rest(values) == [v / median(values[:n] + values[n + 1 :]) for n, v in enumerate(values)]


def test_the_fuller_tracers_scopes(synthetic):
    scopes = [("recv-forward", 0, 5), ("forward-warmup", 5, 15), ("_reduce", 6, 7), ("loss", 15, 16)]
    scopes += [("backward", 20, 40), ("grad-sync", 35, 45), ("optimizer", 45, 48)]
    edges = [(start, 1, name, "B") for name, start, _ in scopes] + [(end, 0, name, "E") for name, _, end in scopes]
    edges = [edge for edge in sorted(edges) if edge[2] != "grad-sync"]
    edges[-2:-2] = [(40, 1, "grad-sync", "B"), (45, 0, "grad-sync", "E")]
    events = [
        {"name": name, "ph": phase, "ts": 1000 * (ms + 1000 * n), "pid": 0, "tid": 0, "args": {"iteration": n}}
        for n in range(4)
        for ms, _, name, phase in edges
    ]
    found = measure(synthetic.write("merged.json", events))
    expected = {"forward": 0.011, "backward": 0.02, "communication": 0.01, "optimizer": 0.003}
    assert found.ranks[0].busy_s[2] == pytest.approx(expected)
    assert found.steps_s == pytest.approx({2: 0.048, 3: 0.048})  # not the second between sampled iterations


def test_a_profiles_kernels_count_for_the_phase_that_launched_them(cli, synthetic, tmp_path):
    synthetic.write("run/a.json", synthetic.profile(0))
    synthetic.write("run/b.json", synthetic.profile(1, forward_us=1900))
    cli("trace", "merge", tmp_path / "run", "-o", tmp_path / "all.json")
    found = cli("trace", "compare", synthetic.plan(), tmp_path / "all.json", "--json").json()
    expected = {"forward": 1, "backward": 2, "optimizer": 0.3, "communication": 1, "idle": 5.7, "step": 10}
    assert measured(found["pipeline_ranks"][0]) == pytest.approx({key: ms / 1e3 for key, ms in expected.items()})
    replicas = cli("trace", "compare", synthetic.plan(), tmp_path / "all.json", "--pp", 1, "--json").json()
    assert [(slow["rank"], round(slow["slowdown"], 3)) for slow in replicas["stragglers"]] == [("rank 1", 1.3)]


def test_a_real_profile(shared):
    found = measure(shared / "samples/kineto/a100_ddp_rank0_of_2.json.gz")
    assert found.steps_s == pytest.approx({4: 0.222442191, 5: 0.219726905, 6: 0.224936243})
    assert (found.device, found.world_size) == ("a100-sxm-40gb", 2)
    assert 0.02 < sum(step["communication"] for step in found.ranks[0].busy_s.values()) <= 0.046876493


@pytest.mark.parametrize("kernels_only", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"schedule": "zbv", "vpp": 2}, {"recompute_layers": 1, "zero": 3, "gpus": 8, "tp": 2}]
)
def test_the_predicted_parts_fit_in_the_step(synthetic, settings, kernels_only):
    step = step_of(synthetic.plan(job={"global_batch": 16}), **settings)
    predicted = predict(step, kernels_only=kernels_only)
    end_s = max(span.end_s for spans in predicted.spans for span in spans)
    assert end_s + step.table.step_s == pytest.approx(step.timing.step_s)
    assert all(min(busy.values()) > 0 and sum(busy.values()) < step.timing.step_s for busy in predicted.busy_s)


@pytest.mark.parametrize("recompute", [0, 1])
def test_layer_costs_add_up_to_the_measured_stages(synthetic, recompute):
    step = step_of(synthetic.plan(), recompute_layers=recompute)
    folder = traced(synthetic, d0p1={"forward_ms": 14, "backward_ms": 25})
    table = measured_table(step, Comparer(step, measure(folder)).comparison())
    times = durations(table, stage_runs(table, split_of(step.strategy)))
    assert times[:4] == pytest.approx([0.01, 0.014, 0.02, 0.025], rel=1e-3)
    assert [cost.saved_bytes for cost in table.rows[0].options] == [c.saved_bytes for c in step.table.rows[0].options]


def test_layer_costs_are_written_as_a_layer_description(cli, synthetic, tmp_path):
    folder = traced(synthetic, d0p1={"forward_ms": 14, "backward_ms": 25})
    assert cli("trace", "compare", synthetic.plan(), folder, "--layer-costs", tmp_path / "costs.json").status == 0
    entries = json.loads((tmp_path / "costs.json").read_text())["layers_description"]
    times = {entry["type"]: entry["time"] for entry in entries}
    assert (2 * times["BODY"] + times["TAIL"]) / (2 * times["BODY"] + times["HEAD"]) == pytest.approx(1.4, rel=1e-2)
    assert cli("balance", tmp_path / "costs.json", "--pp", 2, "--micro-batches", 2, "--memory", "80GiB").status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--global-batch", 4], "runs 2 forward passes a step"), (["--pp", 1, "--gpus", 1], "the trace is of 2 ranks")],
)
def test_another_runs_plan_is_refused(cli, synthetic, flags, message):
    done = cli("trace", "compare", synthetic.plan(), traced(synthetic), *flags)
    assert done.status == 2 and message in done.err
