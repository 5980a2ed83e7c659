"""Synthetic evidence: a cluster whose true constants are the shipped ones times known factors."""

import json
from statistics import mean

import pytest
import yaml

import planner
from planner.plan import Calibration

JOB = {"device": "a100", "gpus": 32, "seq_len": 4096, "global_batch": 256}
LAYOUTS = [(2, 2, 1), (4, 1, 2), (8, 1, 1), (2, 4, 1), (4, 2, 2), (1, 4, 1), (8, 2, 4), (4, 4, 1)]


def plan_of(layout, model="llama3-8b", **settings):
    return planner.load(model, **JOB | dict(zip(("tp", "pp", "micro_batch"), layout, strict=True)) | settings)


def predicted(plan, factors=None):
    calibration = {"device": plan.cluster.device_name, "factors": factors}
    return planner.estimate(plan, calibration=calibration).predicted


def record(plan, **measured):
    return plan.to_dict() | {"measured": measured}


def timed(truth, noise, **settings):
    plans = [plan_of(layout, **settings) for layout in LAYOUTS[: len(noise)]]
    return [record(p, step_time_s=predicted(p, truth).step_time_s * n) for p, n in zip(plans, noise, strict=True)]


def error_on_other_runs(truth, factors):
    plans = map(plan_of, LAYOUTS[3:])
    return mean(abs(predicted(p, factors).step_time_s / predicted(p, truth).step_time_s - 1) for p in plans)


def filling(share):
    """A plan that needs this share of its device's memory."""
    needed_gib = max(rank.needed_gib for rank in predicted(plan_of((2, 1, 1))).memory_by_rank)
    return plan_of((2, 1, 1), device={"name": "mine", "like": "a100", "memory_gib": needed_gib / share})


@pytest.fixture
def calibrate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(records, *arguments, status=0):
        (tmp_path / "runs.jsonl").write_text("".join(json.dumps(run) + "\n" for run in records))
        done = cli("calibrate", *["runs.jsonl"][: len(records)], *arguments, "-o", "c.yaml", "--json")
        assert done.status == status, done.err
        if not status:
            done.saved = yaml.safe_load((tmp_path / "c.yaml").read_text())
            done.factors = done.saved["factors"]
            assert done.saved == done.json()["calibration"]
        return done

    return call


@pytest.mark.parametrize(
    "truth", [{"time_scale": 1.3}, {"time_scale": 0.8}, {"time_scale": 3}, {"sustained_share": 0.7, "launch_s": 1.5}]
)
def test_three_runs_help_on_an_unfamiliar_cluster(calibrate, truth):
    done = calibrate(timed(truth, (1.02, 0.97, 1.01)))
    assert error_on_other_runs(truth, {}) > 0.15
    assert ("in seconds" in done.err) == (truth == {"time_scale": 3})
    assert error_on_other_runs(truth, done.factors) < 0.04
    assert done.json()["errors"]["step_time_s"]["after"] < 0.04 < done.json()["errors"]["step_time_s"]["before"]


def test_three_runs_do_less_harm_than_rescaling_on_a_familiar_cluster(calibrate):
    noise = (1.05, 1.03, 0.99)
    assert error_on_other_runs({}, calibrate(timed({}, noise)).factors) < 0.75 * (mean(noise) - 1)
    assert calibrate(timed({}, (1, 1, 1))).factors == {}


@pytest.mark.parametrize("truth", [{}, {"time_scale": 1.3}])
@pytest.mark.parametrize("stall", [1.6, 10])
def test_a_stalled_run_is_named_and_does_not_poison_the_fit(calibrate, truth, stall):
    done = calibrate(timed(truth, (1, stall, 1)))
    assert error_on_other_runs(truth, done.factors) < 0.025
    assert [(outlier["run"], outlier["key"]) for outlier in done.json()["outliers"]] == [
        ("runs.jsonl, run 2", "step_time_s")
    ]


UNLIKE_PLANS = [((1, 1, 1), {"zero": 3}), ((2, 1, 1), {"zero": 3}), ((2, 4, 1), {}), ((8, 1, 1), {})]


def runs_of_unlike_plans(truth):
    plans = [plan_of(layout, **settings) for layout, settings in UNLIKE_PLANS]
    return [record(plan, step_time_s=predicted(plan, truth).step_time_s) for plan in plans]


@pytest.mark.parametrize(
    ("truth", "part"),
    [
        ({"network_efficiency": 1 / 12, "p2p_efficiency": 1 / 12}, "the network between nodes"),
        ({"link_efficiency": 1 / 8}, "the fabric within a node"),
        ({"launch_s": 5}, "the host"),
    ],
)
def test_unlike_runs_show_which_part_of_the_cluster_is_slow(calibrate, truth, part):
    done = calibrate(runs_of_unlike_plans(truth))
    assert f"the slow runs point to {part}" in done.err
    assert {name: done.factors[name] for name in truth} == pytest.approx(truth, rel=0.1)
    assert error_on_other_runs(truth, done.factors) < 0.02


def test_one_slow_run_names_its_suspect_and_does_not_convict_it(calibrate):
    done = calibrate(runs_of_unlike_plans({"network_efficiency": 1 / 12})[:1])
    assert "may have waited for the network between nodes" in done.err
    assert done.factors.get("network_efficiency", 1) > 0.9


def test_a_network_that_was_timed_is_no_suspect(calibrate, tmp_path):
    done = calibrate(runs_of_unlike_plans({"network_efficiency": 1 / 12})[:1], timings(tmp_path / "t.json", 4, 160))
    assert "network between nodes" not in done.err
    (tmp_path / "c.yaml").rename(tmp_path / "first.yaml")
    later = calibrate(runs_of_unlike_plans({"network_efficiency": 1 / 12}), "--calibration", "first.yaml")
    assert "network between nodes" not in later.err


@pytest.mark.parametrize("share", [0.99, 0.85, 0.8, 0.65])
def test_a_run_that_ran_out_of_memory_no_longer_fits(calibrate, share):
    plan = filling(share)
    done = calibrate([record(plan, oom=True)])
    before, after = predicted(plan), predicted(plan, done.factors)
    assert before.fits and not after.fits
    assert after.step_time_s == before.step_time_s
    assert predicted(planner.load(plan, recompute_layers="all", tp=8), done.factors).fits
    assert done.json()["errors"] == {"oom": {"readings": 1, "before": 1, "after": 0}}


@pytest.mark.parametrize("share", [1.01, 1.1, 1.3])
def test_a_run_that_finished_fits(calibrate, share):
    plan = filling(share)
    assert not predicted(plan).fits
    assert predicted(plan, calibrate([record(plan, oom=False)]).factors).fits


@pytest.mark.parametrize(("share", "is_safe"), [(0.8, True), (0.98, False)])
def test_a_finished_run_overrules_a_failure_of_its_plan(calibrate, share, is_safe):
    """The plan keeps its margin, though, which a plan that only ever finished does without."""
    plan = filling(share)
    done = calibrate([record(plan, oom=True), record(plan, oom=False)])
    after = planner.estimate(plan, calibration=done.saved).predicted
    assert done.factors == {} and "disagree" in done.err
    assert (after.fits, after.safe) == (True, is_safe)


def test_a_later_run_undoes_what_a_failure_taught(calibrate, tmp_path):
    plan = filling(0.8)
    assert calibrate([record(plan, oom=True)]).factors["context_gib"] > 1.5
    (tmp_path / "c.yaml").rename(tmp_path / "first.yaml")
    done = calibrate([record(plan, oom=False)], "--calibration", "first.yaml")
    assert done.factors == {} and "overruled" in done.err


@pytest.mark.parametrize("key", ["peak_allocated_gib", "peak_reserved_gib"])
@pytest.mark.parametrize("ratio", [0.55, 1.8])
def test_a_run_of_another_config_speaks_for_its_own_plan_only(calibrate, key, ratio):
    def misread(layout):
        expected = predicted(plan_of(layout))
        return record(plan_of(layout), step_time_s=1.3 * expected.step_time_s, **{key: ratio * getattr(expected, key)})

    run = misread((8, 1, 1))
    done = calibrate([run, run])
    assert done.factors == {} and "probably not the run's" in done.err
    own = planner.estimate(plan_of((8, 1, 1)), calibration=done.saved).predicted
    assert getattr(own, key) == run["measured"][key]
    other = planner.estimate(plan_of((4, 1, 1)), calibration=done.saved).predicted
    assert other == predicted(plan_of((4, 1, 1)))
    seconded = calibrate([run, misread((4, 4, 1))])
    assert seconded.factors["memory_scale"] == pytest.approx(ratio, rel=0.1)


def test_a_time_beyond_the_devices_peak_is_left_out(calibrate):
    """By 6 FLOPs for each of 7.5 billion weights and 2**20 tokens, 32 devices of 312 TFLOP/s need 4.7 s at least."""
    good = timed({"time_scale": 1.3}, (1, 1, 1))
    done = calibrate([*good, record(plan_of(LAYOUTS[3]), step_time_s=4.6)])
    assert "run 4: left out" in done.err and "peak is 312" in done.err and done.saved == calibrate(good).saved
    # An H100 has 989 TFLOP/s in 16 bits, for which the least is 1.5 s, and twice that rate in fp8.
    for precision, status in (("bf16", 2), ("fp8", 0)):
        calibrate([record(plan_of(LAYOUTS[3], device="h100", precision=precision), step_time_s=1.4)], status=status)


def test_samples_of_unknown_length_may_be_any_amount_faster(calibrate):
    job = {"framework": "transformers", "zero": 3}
    calibrate([record(plan_of((1, 1, 1), **job), step_time_s=2)])
    calibrate([record(plan_of((1, 1, 1), packing=True, **job), step_time_s=2)], status=2)


@pytest.mark.parametrize(
    ("measured", "cause"),
    [
        ({"peak_allocated_gib": 95, "step_time_s": 1}, "peak_allocated_gib is 95, but the device has"),
        ({"peak_reserved_gib": 30_000}, "check the unit"),
        ({"peak_allocated_gib": 30, "peak_reserved_gib": 20}, "swapped"),
    ],
)
def test_impossible_memory_evidence_is_left_out_by_name(calibrate, tmp_path, measured, cause):
    bad, good = record(plan_of((8, 4, 1)), **measured), timed({"time_scale": 1.3}, (1, 1, 1))
    assert cause in calibrate([bad], status=2).err and not (tmp_path / "c.yaml").exists()
    done = calibrate([*good, bad])
    assert "warning: runs.jsonl, run 4: left out" in done.err and cause in done.err
    assert done.saved == calibrate(good).saved


def test_other_runs_can_explain_a_failure_far_below_the_limit(calibrate):
    plan = filling(0.55)
    smaller = planner.load(plan, tp=4)
    reading = record(smaller, peak_allocated_gib=1.5 * predicted(smaller).peak_allocated_gib)
    done = calibrate([reading, record(plan, oom=True)])
    assert "left out" not in done.err and not predicted(plan, done.factors).fits


def test_doubtful_verdicts_are_warned_of(calibrate):
    assert "GiB more" in calibrate([record(filling(0.7), oom=True)]).err
    assert calibrate([record(filling(0.95), oom=True)]).err == ""
    assert "it finished, but its plan needs" in calibrate([record(filling(3), oom=False)]).err


@pytest.mark.parametrize("key", ["peak_allocated_gib", "peak_reserved_gib"])
@pytest.mark.parametrize("ratio", [0.8, 1.06, 1.25])
def test_a_memory_reading_moves_memory_alone(calibrate, key, ratio):
    plan = plan_of(LAYOUTS[0])
    reading = ratio * getattr(predicted(plan), key)
    after = predicted(plan, calibrate([record(plan, **{key: reading})]).factors)
    assert getattr(after, key) == pytest.approx(reading, rel=0.035)
    assert after.step_time_s == predicted(plan).step_time_s


def timings(path, nodes, bus_gb_per_s, small_s=0.0, device="NVIDIA A100-SXM4-80GB"):
    """All-reduces by the ring's closed form. Those up to 16 MiB take `small_s` more."""
    ranks, sizes = 8 * nodes, [2**power for power in range(3, 33)]
    times = [6e-5 + small_s * (size <= 2**24) + 2 * size * (1 - 1 / ranks) / bus_gb_per_s / 1e9 for size in sizes]
    rows = [
        {"kind": "all_reduce", "ranks": ranks, "nodes": nodes, "size_bytes": size, "time_s": time_s}
        for size, time_s in zip(sizes, times, strict=True)
    ]
    head = {"replay_timings": 1, "backend": "nccl", "device": device, "world_size": ranks, "calls": 1, "replay_s": 1}
    path.write_text(json.dumps(head | {"collectives": rows}))
    return path


def constants_of(factors):
    from planner.scenarios import scenario_of

    return scenario_of(plan_of(LAYOUTS[0])).calibrated(factors).constants


@pytest.mark.parametrize("small_s", [0, 2e-3, 0.5])
@pytest.mark.parametrize(("bus_gb_per_s", "gbit"), [(100, 200), (8, 200), (40, 400)])
def test_collectives_move_a_badly_wrong_network(calibrate, tmp_path, bus_gb_per_s, gbit, small_s):
    done = calibrate([], timings(tmp_path / "t.json", 4, bus_gb_per_s, small_s), "--inter-node-gbit-per-gpu", gbit)
    # Eight cards of `gbit` bits carry `gbit` bytes.
    assert constants_of(done.factors).network_efficiency * gbit == pytest.approx(bus_gb_per_s, rel=0.08)
    assert set(done.factors) <= {"network_efficiency", "p2p_efficiency", "network_latency_s", "link_latency_s"}
    assert done.factors.get("link_latency_s", 1) < 1.5 and done.saved["inter_node_gbit_per_gpu"] == gbit


def test_one_nodes_collectives_say_nothing_of_the_network(calibrate, tmp_path):
    done = calibrate([], timings(tmp_path / "t.json", 1, 60))
    assert set(done.factors) <= {"link_efficiency", "link_latency_s"} and "inter_node_gbit_per_gpu" not in done.saved
    assert 300 * constants_of(done.factors).link_efficiency == pytest.approx(60, rel=0.08)


def test_a_slow_network_is_not_counted_twice(calibrate, tmp_path):
    network = timings(tmp_path / "t.json", 4, 10)
    truth = calibrate([], network).factors
    done = calibrate(timed(truth, (1, 1, 1)), network)
    assert error_on_other_runs(truth, done.factors) < 0.01 < error_on_other_runs(truth, {})


def test_collectives_do_not_hide_a_slow_run(calibrate, tmp_path):
    network = timings(tmp_path / "t.json", 4, 100)
    truth = calibrate([], network).factors | {"time_scale": 1.3}
    assert error_on_other_runs(truth, calibrate(timed(truth, (1, 1)), network).factors) < 0.03


def test_real_collectives_with_unhealthy_small_sizes(calibrate, shared):
    from planner import catalog

    done = calibrate([], shared / "samples/nccl-tests/b200_2x8_all_gather.txt")
    constants = catalog.fitted().constants(catalog.device("b200"), "megatron").scaled(done.factors)
    assert 400 * constants.network_efficiency == pytest.approx(260, rel=0.1)  # its bus bandwidth from 2 GiB on
    assert "outliers" in done.err


def test_the_file_says_what_it_is_for_and_warns_elsewhere(calibrate, cli, tmp_path):
    saved = calibrate(timed({"time_scale": 1.3}, (1, 1, 1)), timings(tmp_path / "t.json", 2, 100)).saved
    assert (saved["version"], saved["device"], saved["framework"]) == (1, "a100-sxm-80gb", "megatron")
    assert saved["fitted_on"] == ["runs.jsonl: 3 timed runs", "t.json: 30 timed collectives"]
    estimate = ("estimate", "gpt2", "--tp", 1, "--calibration", "c.yaml", "--device")
    assert cli(*estimate, "a100").err == ""
    assert "not on h100-sxm" in cli(*estimate, "h100").err
    assert "not at 400" in cli(*estimate, "a100", "--inter-node-gbit-per-gpu", 400).err
    text = cli("calibrate", "runs.jsonl", "t.json", "-o", "c.yaml").out
    assert all(word in text for word in ("before", "after", "step time", "collectives", "time_scale"))


def test_names_are_read_in_any_spelling():
    calibration = Calibration.parse({"device": "A100", "framework": " Megatron"})
    assert (calibration.device, calibration.framework) == ("a100-sxm-80gb", "megatron")


def test_a_records_own_calibration_and_margin_are_set_aside(calibrate):
    runs = timed({"time_scale": 1.3}, (1, 1, 1))
    carried = {"calibration": {"device": "a100", "factors": {"time_scale": 1.3}}, "margin_gib": 30}
    assert calibrate([run | carried for run in runs]).factors == calibrate(runs).factors


def test_several_devices_need_a_choice(calibrate, tmp_path):
    own, others = timed({"time_scale": 1.3}, (1, 1, 1)), timed({}, (1, 1), device="h100")
    assert "--device" in calibrate(own + others, status=2).err and not (tmp_path / "c.yaml").exists()
    done = calibrate(own + others, timings(tmp_path / "t.json", 2, 5, device="NVIDIA H100"), "--device", "a100")
    assert done.factors == calibrate(own).factors and done.err.count("left out") == 2
    assert "nothing is left" in calibrate(others, "--device", "a100", status=2).err
    assert "--device" in calibrate([], timings(tmp_path / "t.json", 2, 5, device="cpu"), status=2).err


def test_three_timed_runs_validate_a_device_of_the_users_own(calibrate):
    device = {"name": "mine", "like": "a100"}
    for noise, marked in (((1, 1), True), ((1, 1, 1), False)):
        calibrate(timed({"time_scale": 1.3}, noise, device=device))
        plan = planner.estimate(plan_of(LAYOUTS[4], device=device), calibration="c.yaml")
        assert ("device mine" in plan.predicted.unvalidated) == marked and not plan.cautions()
    other = planner.estimate(plan_of(LAYOUTS[4], device=device | {"name": "other"}), calibration="c.yaml")
    assert "device other" in other.predicted.unvalidated


def test_an_error_log_with_its_plan(calibrate, cli, tmp_path):
    filling(0.9).save(tmp_path / "plan.yaml")
    (tmp_path / "job.err").write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    assert "--plan" in calibrate([], "job.err", status=2).err
    calibrate([], "job.err", "--plan", "plan.yaml")
    assert cli("estimate", "plan.yaml", "--fit").status == 0
    assert cli("estimate", "plan.yaml", "--fit", "--calibration", "c.yaml").status == 1
    assert "also an input" in cli("calibrate", "job.err", "--plan", "plan.yaml", "-o", "job.err").err


def test_vocab_fills_the_gap_of_a_log():
    from planner.evidence.runs import run_plan
    from planner.inputs.loading import gather

    found = gather(plan_of(LAYOUTS[0]), {})
    context = gather([], {"vocab": 1000})
    assert run_plan(found, context).model.vocab == 128256
    del found.values["model"]["vocab"]
    found.unknown["model.vocab"] = "left to the tokenizer"
    assert run_plan(found, context).model == plan_of(LAYOUTS[0]).model.replace(vocab=1000)


def test_it_shows_each_run_and_the_direction_of_its_error(calibrate, cli):
    runs = timed({"time_scale": 1.25}, (1, 1, 1))
    readings = [one for one in calibrate(runs).json()["readings"] if one["key"] == "step_time_s"]
    assert [one["before"] / one["measured"] for one in readings] == pytest.approx([0.8] * 3)
    text = cli("calibrate", "runs.jsonl", "-o", "c.yaml").out
    assert "runs.jsonl, run 2: " in text and "tp 4, pp 1, dp 8, micro-batch 2" in text and "-20.0%" in text


def test_evidence_that_disagrees_is_named(calibrate, tmp_path):
    plan = plan_of(LAYOUTS[0])
    twice = [record(plan, step_time_s=time_s) for time_s in (8, 12)]
    assert "run 1 and runs.jsonl, run 2 disagree" in calibrate(twice).err
    done = calibrate([], timings(tmp_path / "well.json", 2, 150), timings(tmp_path / "sick.json", 2, 20))
    assert "well.json and" in done.err and "sick.json disagree" in done.err
    error = done.json()["errors"]["collectives"]
    assert error["after"] <= error["before"]
    assert "disagree" not in calibrate([], tmp_path / "well.json", timings(tmp_path / "too.json", 2, 140)).err


def test_factors_that_fit_worse_than_none_are_not_written(calibrate):
    slow = {"name": "mine", "like": "a100", "memory_gb_per_s": 200}  # so that the fast run stays under the peak rate
    done = calibrate(timed({}, (1.3, 1.3, 0.3), device=slow))
    assert done.factors == {} and "no constant is moved" in done.err


@pytest.mark.parametrize("ratio", [1.1, 1.25])
def test_a_traced_step_teaches_memory_but_is_no_run(calibrate, tmp_path, ratio):
    plan = filling(0.95)  # so that the traced peak does not fit
    peak_gib = ratio * predicted(plan).peak_allocated_gib
    traced = {"peak_allocated_gib": peak_gib, "peak_reserved_gib": 1.02 * peak_gib, "fits": False}
    (tmp_path / "verify.json").write_text(json.dumps({"plan": plan.to_dict(), "traced": traced}))
    done = calibrate([], "verify.json")
    after = predicted(plan, done.factors)
    assert after.peak_allocated_gib == pytest.approx(peak_gib, rel=0.02) and not after.fits
    assert done.saved["jobs"] == [] and done.saved["fitted_on"] == ["verify.json: 1 traced step"]


def test_a_calibration_of_the_first_release_opens(cli, tmp_path):
    stored = "version: 1\ndevice: a100-sxm-80gb\nframework: megatron\ntimed_runs: 3\nfitted_on: ['a: 3 timed runs']\n"
    (tmp_path / "old.yaml").write_text(stored + "factors: {time_scale: 1.4}\n")
    plan = plan_of(LAYOUTS[0])
    slow = planner.estimate(plan, calibration=tmp_path / "old.yaml").predicted
    assert slow.step_time_s == pytest.approx(1.4 * predicted(plan).step_time_s)
