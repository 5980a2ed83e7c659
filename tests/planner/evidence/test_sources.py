import gzip
import json

import pytest

from planner.evidence import streams
from planner.evidence.drivers import shipped_device
from planner.evidence.sources import read_evidence
from planner.files import to_yaml
from planner.inputs.loading import gather
from planner.report.file_progress import show_progress
from simulator.errors import InputError

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"


def read(path, *inputs, collective=None, **settings):
    return read_evidence(path, gather(list(inputs), settings), collective=collective)


def test_one_bad_record_costs_only_itself(synthetic):
    good = synthetic.PLAN | {"measured": {"step_time_s": "1.5", "tflops": 3}}
    bad = [synthetic.PLAN, good | {"strategy": {"pp": 3}}, good | {"measured": {"oom": False, "step_time": 1}}]
    lines = [json.dumps(good), "{cut", *map(json.dumps, bad), "", json.dumps(good | {"measured": {"oom": True}})]
    found = read(synthetic.write("runs.txt", "\ufeff" + "\r\n".join(lines)))
    assert [run.measured for run in found.runs] == [{"oom": False, "step_time_s": 1.5}, {"oom": True}]
    assert found.skipped_lines == 4 and "line 2" in found.notes[0] and "did you mean 'step_time_s'" in found.notes[3]


@pytest.mark.parametrize(("name", "spell"), [("run.yaml", to_yaml), ("run.json", json.dumps), ("run", to_yaml)])
def test_a_plan_with_its_measurement(synthetic, name, spell):
    record = synthetic.PLAN | {"cluster": {"gpus": 2}, "measured": {"peak_reserved_gib": "61 GiB"}}
    path = synthetic.write(name, spell(record))
    (run,) = read(path, device="h100", tp=2).runs
    assert (run.measured, run.cluster.device, run.strategy.tp) == (
        {"oom": False, "peak_reserved_gib": 61},
        "h100-sxm",
        1,
    )
    with pytest.raises(InputError, match="--device"):
        read(path)


def test_every_shared_record_is_read(shared):
    path = shared / "measured/alephalpha.jsonl"
    assert [run.measured for run in read(path).runs] == [
        json.loads(x)["measured"] for x in path.read_text().splitlines()
    ]


@pytest.mark.parametrize("prefix", ["", "node3: ", "\x1b[32m[rank0]: "])
def test_a_megatron_log(synthetic, prefix):
    (run,) = read(synthetic.write("out", synthetic.megatron_log(prefix=prefix)), device="a100").runs
    assert run.measured == {"oom": False, "step_time_s": 1, "peak_allocated_gib": 3, "peak_reserved_gib": 5}
    assert (run.model.layers, run.model.vocab, run.strategy.pp, run.job.global_batch) == (4, 32000, 2, 8)


def test_megatron_restarts_and_running_out_of_memory(synthetic):
    text = synthetic.megatron_log((), (), micro_batch_size=8) + OOM + synthetic.megatron_log((9000,), ())
    found = read(synthetic.write("out", text + synthetic.megatron_log(memory_ranks=[1])), device="a100")
    assert [run.measured for run in found.runs] == [{"oom": True}, {"oom": False, "step_time_s": 1}]
    assert found.runs[0].strategy.micro_batch == 8
    assert "not every pipeline rank" in found.notes[0] and "no iteration after its warm-up" in found.notes[1]
    assert read(synthetic.write("err", OOM), str(synthetic.plan())).runs[0].measured == {"oom": True}


def test_megatron_intervals_that_do_not_count(synthetic):
    text = synthetic.megatron_log((9000, 9000, 300, 400, 2000, 7))
    text = text.replace("300 | global batch size:     8", "300 | global batch size:     4")
    text = text.replace(
        "400 | global batch size:     8 | number of skipped iterations:   0", "400 | number of skipped iterations: 1"
    )
    found = read(synthetic.write("out", text[: text.index("(ms): 7") + 7]), device="a100")
    assert (found.runs[0].measured["step_time_s"], found.skipped_lines) == (2, 1)


@pytest.mark.parametrize(
    ("name", "step_s", "allocated_mib", "layout"),
    [
        ("v100_16gpu_gpt_tp4_pp4", 1.3806, 26204.56, (4, 4, 1, 0, "all")),
        ("16gpu_gpt_megatron_deepspeed", 75.1824, 68581.81, (1, 1, 16, 1, 0)),
    ],
)
def test_real_megatron_logs(shared, name, step_s, allocated_mib, layout):
    (run,) = read(shared / f"samples/megatron-log/{name}.log", device="v100").runs
    assert (run.measured["step_time_s"], 1024 * run.measured["peak_allocated_gib"]) == pytest.approx(
        (step_s, allocated_mib)
    )
    s = run.strategy
    assert ((s.tp, s.pp, s.dp, s.zero, s.recompute_layers), run.job.attention) == (layout, "unfused")


def test_a_torchtitan_log_needs_nothing_else(synthetic):
    found = read(synthetic.write("out", synthetic.torchtitan_log()))
    (run,), s = found.runs, found.runs[0].strategy
    assert run.measured == {"oom": False, "step_time_s": 16 * 8192 / (4096 * 8), "peak_reserved_gib": 44}
    assert (found.device, run.framework, run.model.ffn_hidden, run.job.compile) == (
        "h100-sxm",
        "torchtitan",
        14336,
        True,
    )
    assert (s.tp, s.dp, s.micro_batch, s.zero, s.recompute_layers) == (2, 4, 2, 3, "all")


def test_a_newer_torchtitan_log_with_a_pipeline(synthetic):
    mesh = "Building device mesh with parallelism: pp=2, dp_replicate=2, dp_shard=2, cp=1, tp=1, ep=1, etp=1"
    text = synthetic.torchtitan_log(mesh, ["Using pipeline schedule Interleaved1F1B with 2 microbatches and 4 stages."])
    start, end = text.index("with TransformerModelArgs"), text.index("1e-05)") + 6
    shape = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256, "multiple_of": 1024}
    text = text[:start] + "with " + json.dumps(shape | {"ffn_dim_multiplier": 1.3}, indent=2) + text[end:]
    (run,) = read(synthetic.write("out", text)).runs
    s = run.strategy
    assert (s.pp, s.vpp, s.dp, s.zero_group, s.micro_batch, s.schedule) == (2, 2, 4, 2, 1, "interleaved")
    assert "peak_reserved_gib" not in run.measured  # only one stage's is printed
    with pytest.raises(InputError, match="8,030,261,248 parameters"):
        read(synthetic.write("out", text), str(synthetic.plan()))


def test_real_torchtitan_logs(shared):
    path = shared / "samples/torchtitan/h100_32gpu_llama3_8b_steps_only.log"
    with pytest.raises(InputError, match=r"--model.*--device.*--gpus.*--seq-len.*--global-batch"):
        read(path)
    (run,) = read(path, model="llama3-8b", device="h100", gpus=32, seq_len=8192, global_batch=32, micro_batch=1).runs
    assert (run.measured["step_time_s"], run.measured["peak_reserved_gib"], run.strategy.zero) == (
        8192 / 6785,
        68.57,
        3,
    )
    found = read(shared / "samples/torchtitan/xpu_24dev_fork_filtered.log", device="a100")
    assert (found.device, found.runs[0].model.ffn_hidden, found.runs[0].strategy.dp) == (None, 11008, 24)
    assert found.runs[0].measured["step_time_s"] == pytest.approx(0.618, abs=0.004)  # by the lines' own timestamps


@pytest.mark.parametrize("prefix", ["", "0: ", "[1,0]<stdout>:"])
def test_an_rccl_tests_table(synthetic, prefix):
    text = synthetic.nccl_table(prefix=prefix)
    found = read(synthetic.write("out", text + text.splitlines()[-1][:60]))
    assert found.collectives == [("all_gather", 4, 2, 2**20, 50e-6), ("all_gather", 4, 2, 2**30, 0.0125)]
    assert (found.device, found.skipped_lines) == ("mi300x", 1)


def test_an_unnamed_collective_is_never_guessed(synthetic):
    path = synthetic.write("out", synthetic.nccl_table(""))
    with pytest.raises(InputError, match="--collective all_gather or all_to_all"):
        read(path)
    assert read(path, collective="alltoall").collectives[0].kind == "all_to_all"
    with pytest.raises(InputError, match="not those of all_reduce"):
        read(path, collective="all_reduce")
    assert read(synthetic.write("out", synthetic.nccl_table("", 1.5, "sum"))).collectives[0].kind == "all_reduce"
    found = read(synthetic.write("out", synthetic.nccl_table("broadcast_perf", 1)))
    assert not found.collectives and "broadcast is left out" in found.notes[0]


@pytest.mark.parametrize(
    ("name", "device", "last"),
    [
        ("a100_1x8_old_all_gather", "a100-sxm-40gb", ("all_gather", 8, 1, 8589934592, 0.033646)),
        ("a100_1x8_old_all_reduce", "a100-sxm-40gb", ("all_reduce", 8, 1, 8589934592, 0.063896)),
        ("a100_1x8_old_alltoall", "a100-sxm-40gb", ("all_to_all", 8, 1, 8589934592, 0.033508)),
        ("a100_1x8_old_reduce_scatter", "a100-sxm-40gb", ("reduce_scatter", 8, 1, 8589934592, 0.032464)),
        ("b200_2x8_all_gather", "b200", ("all_gather", 16, 2, 8589934592, 0.03097)),
        ("h100_10x1_five_collectives", "h100-sxm", ("send_recv", 10, 10, 17179869184, 0.691104)),
        ("h100_10x8_five_collectives", "h100-sxm", ("send_recv", 80, 10, 17179869184, 1.128428)),
        ("h100_1x8_all_reduce", "h100-sxm", ("all_reduce", 8, 1, 17179869184, 0.062648)),
        ("h200_2x1_all_reduce", "h200", ("all_reduce", 2, 2, 8589934592, 0.269368)),
    ],
)
def test_real_nccl_tests(shared, name, device, last):
    found = read(shared / f"samples/nccl-tests/{name}.txt")
    assert (found.device, found.collectives[-1], found.skipped_lines) == (device, last, 0)


def test_a_trace_is_a_run_of_the_given_plan(cli, synthetic, tmp_path):
    for stage in range(2):
        synthetic.write(f"run/benchmark-data-0-pipeline-{stage}-tensor-0.json", synthetic.rank_records(stage))
    cli("trace", "merge", tmp_path / "run", "-o", tmp_path / "merged.json.gz")
    (run,) = read(tmp_path / "merged.json.gz", str(synthetic.plan())).runs
    assert run.measured["step_time_s"] == pytest.approx(0.102)
    with pytest.raises(InputError, match="--plan"):
        read(tmp_path / "merged.json.gz")
    with pytest.raises(InputError, match="forward passes"):
        read(tmp_path / "merged.json.gz", str(synthetic.plan()), global_batch=6)


def test_replay_timings(synthetic):
    row = {"kind": "all_reduce", "ranks": 8, "nodes": 1, "size_bytes": 4096, "time_s": 2e-05}
    data = {"replay_timings": 1, "backend": "nccl", "device": "NVIDIA H200", "world_size": 8, "calls": 8, "replay_s": 1}
    found = read(synthetic.write("timings.yaml", to_yaml(data | {"collectives": [row]})))
    assert (found.collectives, found.device) == ([tuple(row.values())], "h200")


@pytest.mark.parametrize(
    ("driver", "name"),
    [
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("NVIDIA A100-PCIE-40GB", None),
        ("NVIDIA H20", "h20"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("Tesla V100-SXM2-32GB", "v100"),
        ("Tesla V100-SXM2-16GB", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_drivers_names(driver, name):
    assert shipped_device(driver) == name


def test_cut_gzip_keeps_what_is_whole_and_shows_progress(synthetic, monkeypatch, capsys):
    monkeypatch.setattr(streams, "PROGRESS_EVERY_S", 0)
    packed = gzip.compress((synthetic.nccl_table() + "".join(f"{n}\n" for n in range(9000))).encode())
    found = read_evidence(synthetic.write("out.gz", packed[:-500]), gather([], {}), show_progress)
    assert len(found.collectives) == 2 and "cut off" in found.notes[0]
    assert "out.gz: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(("contents", "message"), [(b"", "nothing to learn"), ("a\n".encode("utf-16"), "UTF-8")])
def test_other_files_are_refused(synthetic, contents, message):
    with pytest.raises(InputError, match=message):
        read(synthetic.write("out", contents))


FAST_TABLE = [
    "# nThread 1 nGpus 1 minBytes 1048576 maxBytes 8589934592 step: 2(factor)",
    *(f"#  Rank  {rank} Group  0 Pid 50{rank} on node0 device  {rank} [0x10] NVIDIA B200" for rank in range(2)),
    "#       size         count      type   redop    root     time   algbw   busbw  #wrong",
    "     1048576        131072     float    none      -1    20.00   52.43   26.21       0",
    "  1073741824     134217728     float    none      -1  1000.00  1073.7  536.87       0",
    "  8589934592    1073741824     float    none      -1  4000.00  2147.5  1073.7       0",
]
FAST_TIMINGS = [("all_gather", 2, 1, size, time_s) for size, time_s in ((2**20, 2e-5), (2**30, 1e-3), (2**33, 4e-3))]
FOOTER = "# Avg bus bandwidth    : 200.0"
STRAY = "  1073741824     134217728     float    none      -1  9000.00  119.30  111.85       0"


@pytest.mark.parametrize(
    ("lines", "skipped"),
    [
        (FAST_TABLE, 0),
        (FAST_TABLE[1:], 0),
        ([*FAST_TABLE, FOOTER, FAST_TABLE[-1]], 1),
        ([*FAST_TABLE, STRAY], 1),
        ([*FAST_TABLE, FAST_TABLE[3], FAST_TABLE[-1]], 1),
        *(
            ([tag + line.replace("-1 ", f"-1{tag} ") for line in FAST_TABLE], 0)
            for tag in ("[1,0]<stdout>:", "[prterun-n0-41@1,0]<stdout>: ", "Tue Mar  3 10:00:00 2026[1,0]<stdout>:")
        ),
    ],
)
def test_nccl_tables_as_they_are_really_saved(synthetic, lines, skipped):
    found = read(synthetic.write("out", "\n".join(lines)), collective="all_gather")
    assert (found.collectives, found.skipped_lines) == (FAST_TIMINGS, skipped)


def test_two_nccl_tables_that_both_lack_their_first_line(synthetic):
    other = [line.replace("Rank  1 Group  0 Pid 501 on node0", "Rank  1 Pid 501 on node1") for line in FAST_TABLE[1:]]
    found = read(synthetic.write("out", "\n".join([*FAST_TABLE[1:], *other])), collective="all_gather")
    assert [timing.nodes for timing in found.collectives] == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("policy", "saved", "recompute"),
    [
        ("FullActivationRematConfig", "none", ("all", ())),
        ("ActivationRematConfig", "none", ("all", ())),
        ("DefaultActivationRematConfig", "['*']", (0, ("per_op",))),
    ],
)
def test_torchtitans_recompute_policy_is_read(synthetic, policy, saved, recompute):
    line = f"Applied {policy} to 32 transformer blocks. Save patterns: {saved}, recompute patterns: none"
    text = synthetic.torchtitan_log().replace("Applied full activation checkpointing to the model", line)
    assert line in text
    strategy = read(synthetic.write("out", text)).runs[0].strategy
    assert (strategy.recompute_layers, strategy.recompute_modules) == recompute


def test_a_trainers_progress_bar_gives_the_steady_step(synthetic):
    """The bar's figures are tqdm's own average of a first step of a minute, and then steps of 2 s."""
    average, lines = 0, ["Map: 100%|##| 9/9 [00:01<00:00,  9.00it/s]"]
    for step, time_s in enumerate([60, 3, 2, 2, 2, 2, 2, 2], 1):
        average = 0.3 * time_s + 0.7 * average
        lines += [f" 10%|#   | {step}/80 [01:00<09:00, {average / (1 - 0.7**step):5.2f}s/it]", "{'loss': '5.5'}"]
    lines += [f" 50%|## | {step}/20 [00:01<00:01,  9.00it/s]" for step in range(1, 9)]  # an evaluation
    (run,) = read(synthetic.write("out", "\r".join(lines)), str(synthetic.plan())).runs
    assert run.measured["step_time_s"] == pytest.approx(2, rel=0.01)
