import json
import pickle
import pickletools
import re
from collections import Counter

import pytest

from planner.inputs.loading import complete, gather
from planner.report.views import simulation
from planner.report.views.simulation import FILES, write_simulation
from planner.report.views.torch_snapshot import Heap
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.layers.op import Op

MODEL = {"layers": 4, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 32768}
PLAN = {
    "model": MODEL,
    "cluster": {"device": "a100", "gpus": 8},
    "job": {"seq_len": 2048, "global_batch": 8},
    "strategy": {"tp": 2, "pp": 2},
}


@pytest.fixture
def plan_file(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    return tmp_path / "plan.json"


def events(folder):
    return json.loads((folder / "tracing_logs.json").read_text())["traceEvents"]


def operators(folder):
    return [event for event in events(folder) if event.get("cat") == "compute"]


def test_it_writes_four_files_and_a_summary(cli, plan_file, tmp_path):
    folder = tmp_path / "new" / "step one"
    done = cli("simulate", plan_file, "-o", folder)
    assert (done.status, done.err) == (0, "")
    assert sorted(path.name for path in folder.iterdir()) == sorted(FILES)
    summary = cli("simulate", plan_file, "-o", folder, "--json").json()
    assert f"{summary['slices']:,} on 2 ranks; 4 of 4 micro-batches" in done.out
    assert f"{summary['peak_allocated_gib']:.2f} GiB" in done.out
    rows = json.loads((folder / "simu_memory_snapshot.json").read_text())["events"]
    assert f"Operator  {max(rows, key=lambda row: row['allocated_bytes'])['op_name']} in " in done.out


def test_the_files_have_the_fields_that_simumax_scripts_read(cli, plan_file, tmp_path):
    cli("simulate", plan_file, "-o", tmp_path, "--recompute-layers", 1)
    slices = [event for event in events(tmp_path) if event["ph"] == "X"]
    assert {event["pid"] for event in slices} == {"rank0", "rank4"}
    assert {"forward", "backward", "communication", "wait", "pipeline"} <= {event["tid"] for event in slices}
    assert {event["cat"] for event in slices} == {"compute", "comm", "scope"}
    for event in slices:
        args = event["args"]
        assert args["direction"] in ("fwd", "bwd") and args["call_stack"][-1] == args["base_name"]
        assert (args["stream_type"] == "comm") == (event["cat"] == "comm")
    first = next(event for event in slices if event["name"] == "qkv")
    assert first["args"]["call_stack"] == ["microbatch 0", "stage 0", "layer 0 (attention+mlp)", "qkv"]
    snapshot = json.loads((tmp_path / "simu_memory_snapshot.json").read_text())
    assert snapshot["schema"] == "simumax_memory_snapshot_v1"
    assert {row["phase"] for row in snapshot["events"]} == {"init", "fwd", "bwd"}
    assert all({"rank", "ts_us", "op_name", "microbatch", "chunk"} <= set(row) for row in snapshot["events"])
    wanted = {"token_id", "rank", "op_name", "microbatch", "chunk", "size_bytes", "alloc_ts_us"}
    assert all(wanted <= set(row) for row in snapshot["cache_tokens"])


def test_slices_carry_the_shapes_flops_and_bytes_of_the_closed_form(cli, plan_file, tmp_path):
    cli("simulate", plan_file, "-o", tmp_path, "--recompute-modules", "mlp")
    up = {event["args"]["phase"]: event["args"] for event in operators(tmp_path) if "mlp_up" in event["name"]}
    flops = 2 * 2048 * 4096 * 1024  # half of the gate and the up projection
    assert up["forward"]["shape"] == [2048, 4096, 1024, 1]
    assert {phase: args["flops"] for phase, args in up.items()} == {
        "forward": flops,
        "recompute": flops,
        "backward": 2 * flops,
    }
    assert up["forward"]["bytes"] == 2 * (2048 * 1024 + 2048 * 4096 + 1024 * 4096)
    gather, matmul = (
        next(e for e in events(tmp_path) if e["ph"] == "X" and e["args"].get(key) == "mlp_up")
        for key in ("operator", "base_name")
    )
    assert (gather["name"], gather["args"]["bytes"]) == ("all_gather (tp)", 2 * 2048 * 1024)
    assert gather["ts"] + gather["dur"] == matmul["ts"]
    again = {event["args"]["base_name"] for event in operators(tmp_path) if event["args"]["phase"] == "recompute"}
    assert again == {"mlp_up", "mlp_act", "mlp_down"}


def test_static_memory_is_split_by_kind(cli, plan_file, tmp_path):
    cli("simulate", plan_file, "-o", tmp_path, "--tp", 1, "--pp", 1, "--zero", 0)
    result = json.loads((tmp_path / "simu_memory_result.json").read_text())
    parameters = 4 * (4 * 1024**2 + 3 * 1024 * 4096 + 2 * 1024) + 2 * 32768 * 1024 + 1024
    kinds = result["static_bytes_by_kind_by_rank"]["rank0"]
    assert sum(kinds.values()) == result["static_allocated_bytes_by_rank"]["rank0"]
    sizes = [kinds[kind] for kind in ("weights", "gradients", "optimizer")]
    assert sizes == pytest.approx([2 * parameters, 4 * parameters, 12 * parameters], rel=0.05)


def test_gradient_sync_is_hidden_behind_the_last_backward_only_with_overlap(cli, plan_file, tmp_path):
    def syncs_before_the_optimizer(overlap):
        cli("simulate", plan_file, "-o", tmp_path, "--pp", 1, "--overlap-dp", overlap)
        last = next(event for event in events(tmp_path) if event["name"] == "backward 1")
        syncs = [event["ts"] for event in events(tmp_path) if event["name"] == "gradient_sync (dp)"]
        optimizer = next(event for event in operators(tmp_path) if event["name"] == "optimizer")
        assert syncs and last["ts"] < min(syncs) and max(syncs) < optimizer["ts"]
        return sum(start < last["ts"] + last["dur"] for start in syncs)

    assert syncs_before_the_optimizer("false") == 0
    assert syncs_before_the_optimizer("true") >= 4


@pytest.mark.parametrize(
    ("flags", "ranks", "arrows"),
    [(["--all-ranks"], range(8), 4 * 8), (["--ranks", " 5, 0-1,1"], [0, 1, 5], 8), (["--ranks", "6"], [6], 0)],
)
def test_ranks_can_be_chosen(cli, plan_file, tmp_path, flags, ranks, arrows):
    summary = cli("simulate", plan_file, "-o", tmp_path, "--json", *flags).json()
    assert [(rank["rank"], rank["pipeline_rank"]) for rank in summary["ranks"]] == [(n, n // 4) for n in ranks]
    assert {event["pid"] for event in events(tmp_path)} == {f"rank{n}" for n in ranks}
    ends = Counter(event["id"] for event in events(tmp_path) if event["ph"] in "sf")
    assert list(ends.values()) == [2] * arrows


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ranks", "8"], "within 0-7"),
        (["--ranks", "3-1"], "rising range"),
        (["--ranks", "first"], "such as 0,8-11"),
        (["--ranks", ""], "such as 0,8-11"),
        (["--ranks", "0", "--all-ranks"], "not both"),
        (["--detailed-micro-batches", "-1"], "from 0 up"),
        (["--global-batch", "2000000"], "smaller --global-batch"),
        (["--global-batch", "20000", "--detailed-micro-batches", "10000"], "give --detailed-micro-batches"),
        (["--gpus", "1048576", "--global-batch", "1048576", "--all-ranks"], "fewer with --ranks"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(cli, plan_file, tmp_path, flags, cause):
    done = cli("simulate", plan_file, "-o", tmp_path / "out", *flags)
    assert done.status == 2 and cause in done.err
    assert not (tmp_path / "out").exists()


def test_outputs_never_replace_an_input_or_another_file(cli, plan_file, tmp_path):
    assert "cannot make the folder" in cli("simulate", plan_file, "-o", plan_file).err
    named = plan_file.rename(tmp_path / "tracing_logs.json")
    assert "is also an input" in cli("simulate", named, "-o", tmp_path).err
    assert json.loads(named.read_text()) == PLAN


def test_a_large_trace_is_cut_with_a_notice_and_keeps_the_whole_step(cli, plan_file, tmp_path, monkeypatch):
    whole = cli("simulate", plan_file, "-o", tmp_path, "--global-batch", 40, "--json").json()
    monkeypatch.setattr(simulation, "USUAL_EVENTS", 3000)
    done = cli("simulate", plan_file, "-o", tmp_path, "--global-batch", 40, "--json")
    cut = done.json()
    assert 0 < cut["detailed_micro_batches"] < whole["detailed_micro_batches"] == 20
    assert f"first {cut['detailed_micro_batches']} of 20 micro-batches" in done.err
    assert len(events(tmp_path)) <= 3000
    drawn = {event["args"].get("microbatch", 0) for event in operators(tmp_path)}
    assert drawn == set(range(cut["detailed_micro_batches"]))
    assert (cut["duration_s"], cut["peak_allocated_gib"]) == (whole["duration_s"], whole["peak_allocated_gib"])


def test_the_advised_number_of_micro_batches_is_accepted_and_within_the_limit(cli, plan_file, tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "MAX_EVENTS", 4000)
    flags = ["simulate", plan_file, "-o", tmp_path, "--global-batch", 40, "--detailed-micro-batches"]
    advised = int(re.search(r"--detailed-micro-batches (\d+)", cli(*flags, 20).err)[1])
    assert cli(*flags, advised + 1).status == 2
    assert cli(*flags, advised).status == 0
    assert 2000 < len(events(tmp_path)) <= 4000


def test_the_pickle_is_plain_data_that_reuses_addresses(cli, plan_file, tmp_path):
    cli("simulate", plan_file, "-o", tmp_path, "--global-batch", 40)
    raw = (tmp_path / "simu_memory_viz_snapshot.pickle").read_bytes()
    codes = {code.name for code, _, _ in pickletools.genops(raw)}
    assert raw[:2] == b"\x80\x04" and not any(re.search("GLOBAL|REDUCE|BYTES|SET$", code) for code in codes)
    snapshot = pickle.loads(raw)
    peaks = json.loads((tmp_path / "simu_memory_result.json").read_text())["peak_allocated_bytes_by_rank"]
    for segment, trace, peak in zip(snapshot["segments"], snapshot["device_traces"], peaks.values(), strict=True):
        assert peak <= segment["total_size"] < 1.2 * peak
        assert sum(event["size"] for event in trace if event["action"] == "alloc") > 3 * peak
        assert "unknown" in {event["category"] for event in trace}


def test_a_heap_joins_neighbouring_holes_and_grows_its_last_one():
    heap = Heap()
    assert [heap.take(10) for _ in range(5)] == [0, 10, 20, 30, 40]
    for start in (0, 20, 10, 40):
        heap.give_back(start, 10)
    assert [heap.take(35), heap.take(25), heap.take(5), heap.take(1), heap.size_bytes] == [40, 0, 25, 75, 76]


def test_a_user_s_names_stay_text(tmp_path):
    odd = 'a"b\\{c}\n\u00e9%s'
    hook = Hook("own", layers={odd: lambda shard: [Op(odd, moved_bytes=1e8, saved_bytes=1e6, temp_bytes=1e11)]})
    plan = complete(gather(PLAN | {"model": MODEL | {"name": odd, "layer_pattern": [odd]}}, {}))
    summary = write_simulation(plan, str(tmp_path), ranks=[0], micro_batches=1, hook=hook)
    assert summary.ranks[0].op == odd
    assert odd in {event["name"] for event in operators(tmp_path)}
    assert odd in {row["op_name"] for row in json.loads((tmp_path / FILES[1]).read_text())["cache_tokens"]}
    with pytest.raises(InputError, match="none is given"):
        write_simulation(plan, tmp_path, ranks=[], hook=hook)
