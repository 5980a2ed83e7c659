"""Sizing, the longest sequence and --why, through the command line."""

import json
import subprocess
import sys

import optuna
import pytest

import planner
from planner.inputs.quantities import DAYS, TOKENS, counts, quantity
from planner.optimize import winner
from searchspaces.knobs import KNOBS
from simulator.errors import NothingFitsError

MODEL = {"layers": 4, "hidden": 1536, "ffn_hidden": 4096, "heads": 12, "vocab": 32000}
NARROW = "--pp", 1, "--micro-batch", 1, "--recompute-modules", "none", "--alternatives", 0


@pytest.fixture
def search(cli, tmp_path):
    def call(*flags, **model):
        (tmp_path / "model.json").write_text(json.dumps(MODEL | model))
        return cli("search", tmp_path / "model.json", "--device", "a100", *NARROW, *flags)

    return call


def test_amounts_and_ranges():
    assert [quantity("", text, TOKENS, "") for text in ("15T", "300 b", "1e12")] == [15e12, 300e9, 1e12]
    assert [quantity("", text, DAYS, "") for text in ("30", "36h", "4w", "2 days")] == [30, 1.5, 28, 2]
    assert counts("", "128, 64,64") == [64, 128]
    assert counts("", "64..600") == [64, 128, 256, 512, 600]
    assert counts("", "8,64..128:32") == [8, 64, 96, 128]


def test_the_front_is_what_no_point_beats(search, tmp_path):
    grid = "--device", "a100,h100", "--gpus", "2,8,32", "--global-batch", 64, "--tokens", "300B"
    done = search(*grid, "--price-per-gpu-hour", "h100=9,a100=1", "--json", "-o", tmp_path / "plan.yaml")
    sizing = done.json()["sizing"]
    prices = {"a100-sxm-80gb": 1, "h100-sxm": 9}
    points = sizing["points"]
    for point in points:
        steps = 300e9 / (64 * 4096)
        assert point["days"] == pytest.approx(
            steps * point["plan"]["predicted"]["step_time_s"] / 86400 / point["goodput"]
        )
        assert point["cost"] == pytest.approx(point["days"] * 24 * point["gpus"] * prices[point["device"]])
        beaten = any(other["days"] < point["days"] and other["cost"] <= point["cost"] for other in points)
        assert point["on_front"] == (not beaten)
    assert 1 < len(sizing["front"]) < len(points) == 6
    assert points[sizing["cheapest"]]["cost"] == min(point["cost"] for point in points)
    assert (
        planner.estimate(tmp_path / "plan.yaml").to_dict() == done.json()["plan"] == points[sizing["cheapest"]]["plan"]
    )

    days = points[sizing["cheapest"]]["days"] * 0.99
    timely = search(*grid, "--price-per-gpu-hour", "1,9", "--deadline", days, "--json", "--jobs", 2).json()["sizing"]
    assert timely["points"] == points
    assert points[timely["cheapest"]]["cost"] == min(point["cost"] for point in points if point["days"] <= days)


def test_a_missed_deadline_saves_no_plan(search, tmp_path):
    done = search("--gpus", "1,2", "--tokens", "15T", "--deadline", "36h", "-o", tmp_path / "plan.yaml")
    assert (done.status, (tmp_path / "plan.yaml").exists()) == (1, False)
    assert "deadline of 1.5 days; the fastest is 2 x" in done.err and "Recommended" not in done.out


def test_every_point_trains_the_same_job(search):
    points = search("--gpus", "8,24,2048", "--tp", 1, "--cp", 1, "--json").json()["sizing"]["points"]
    chosen_for_speed = {key for knob in KNOBS for key in knob.keys}
    jobs = [
        {key: value for key, value in point["plan"]["job"].items() if key not in chosen_for_speed} for point in points
    ]
    assert len({json.dumps(job) for job in jobs}) == 1


def test_the_fewest_gpus_that_fit(search):
    # 4.5 billion parameters at 18 bytes do not fit on one 80 GB device, and 3 devices cannot share a batch of 8.
    flags = "--gpus", "1..4:1", "--global-batch", 8, "--tp", 1, "--cp", 1, "--json"
    sizing = search(*flags, hidden=6144, ffn_hidden=52000).json()["sizing"]
    assert [point["outcome"] for point in sizing["points"]] == ["too large", "fits", "illegal", "fits"]
    assert sizing["fewest_gpus"] == 1
    assert search(*flags, hidden=6144, ffn_hidden=520000).status == 1


@pytest.mark.parametrize("form", ["{}", "sqlite:///{}"])
def test_storage_keeps_each_study_and_the_front(search, tmp_path, form):
    storage = form.format(tmp_path / "studies")
    first, again = (search("--gpus", "1,2", "--global-batch", 8, "--storage", storage, "--json").json() for _ in "12")
    assert first["plan"] == again["plan"]
    if form == "{}":
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(storage))
    *names, front = sorted(optuna.get_all_study_names(storage))
    assert names == ["planner-a100-sxm-80gb-1-8", "planner-a100-sxm-80gb-2-8"]
    best = optuna.load_study(study_name=front, storage=storage).best_trials
    assert sorted(trial.number for trial in best) == sorted(first["sizing"]["front"])


def test_an_early_end_gives_what_is_known(search, monkeypatch):
    late = search("--gpus", "1,2", "--time-limit", 0.001, "--json").json()["sizing"]
    real = winner.find_winner

    def interrupted(plan, *rest):
        if plan.cluster.gpus == 2:
            raise KeyboardInterrupt
        return real(plan, *rest)

    monkeypatch.setattr(winner, "find_winner", interrupted)
    cut = search("--gpus", "1,2", "--json").json()["sizing"]
    for sizing, cause in ((late, "time limit"), (cut, "interrupt")):
        assert ([p["outcome"] for p in sizing["points"]], sizing["stopped"]) == (["fits", "not searched"], cause)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gpus", "1..1000000:1"), "limit of 256 points"),
        (("--gpus", "64..8"), "is no range"),
        (("--gpus", "1,024"), "write 1024"),
        (("--gpus", "8,1e9"), "gpus"),
        (("--tokens", "many"), "--tokens"),
        (("--tokens", "nan"), "--tokens"),
        (("--deadline", 30), "needs the length"),
        (("--price-per-gpu-hour", "1,2"), "one for each"),
        (("--device", "a100,h100", "--price-per-gpu-hour", "a100=1"), "one for each"),
        (("--longest-sequence", "--seq-len", 4096), "no --seq-len"),
        (("--why", "tp"), "key=value"),
        (("--why", "tpp=8"), "did you mean"),
        (("--why", "tp=2,tp=4"), "each key once"),
        (("-o", "same", "--report", "same"), "of their own"),
    ],
)
def test_bad_flags(search, flags, message):
    done = search(*flags)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


@pytest.mark.parametrize(("gpus", "unit"), [(1, 128), (3, 384)])
def test_the_longest_sequence_fits_and_the_next_does_not(search, gpus, unit):
    found = search("--gpus", gpus, "--cp", gpus, "--longest-sequence", "--json").json()
    length = found["longest_sequence"]["seq_len"]
    assert length == found["plan"]["job"]["seq_len"] and length % (2 * gpus) == 0
    assert found["plan"]["predicted"]["safe"] and not found["plan"]["objections"]
    with pytest.raises(NothingFitsError):
        planner.search(MODEL, device="a100", gpus=gpus, cp=gpus, seq_len=length + unit, recompute_modules="none")


def test_the_longest_sequence_has_limits(search):
    found = search("--gpus", 1, "--longest-sequence", "--global-batch", 3, "--json", learned_positions=1000).json()
    assert found["longest_sequence"] == {"seq_len": 1000, "limited_by": "positions"}
    assert found["plan"]["job"]["global_batch"] == 3
    done = search("--gpus", 1, "--longest-sequence", ffn_hidden=2_000_000)
    assert done.status == 1 and "more GPUs" in done.err


def test_why_each_choice_lost(search):
    asked = ["tp=8", "zero=0,tp=1", "recompute-layers=all", "pp=1"]
    flags = "--gpus", 8, "--global-batch", 64, *(word for choice in asked for word in ("--why", choice))
    found = search(*flags, "--json", hidden=6144, ffn_hidden=52000).json()
    illegal, large, slower, chosen = found["why"]
    assert [why["outcome"] for why in found["why"]] == ["illegal", "too large", "slower", "chosen"]
    assert "the 12 heads" in illegal["reason"] and chosen["plan"] is None
    predicted = large["plan"]["predicted"]
    rank = predicted["memory_by_rank"][large["fullest_rank"]]
    assert large["over_gib"] == pytest.approx(rank["needed_gib"] + rank["margin_gib"] - predicted["capacity_gib"])
    lost_s = slower["plan"]["predicted"]["step_time_s"] - found["plan"]["predicted"]["step_time_s"]
    assert sum(slower["extra_time_by_cause_s"].values()) == pytest.approx(lost_s)
    assert next(iter(slower["extra_time_by_cause_s"])) == "recompute"
    text = search(*flags, hidden=6144, ffn_hidden=52000).out
    for words in ("tp=8? Illegal for megatron: tp 8", "Too large", "Rank 0     optimizer", "s in recompute"):
        assert words in text


def test_a_report_and_the_next_step(search, tmp_path):
    done = search(
        "--gpus", "1,2", "--global-batch", 4, "-o", tmp_path / "my plan.yaml", "--report", tmp_path / "r.html"
    )
    assert done.out.endswith(f"Next: planner export '{tmp_path}/my plan.yaml'\n")
    assert 'id="sizing"' in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_plain_search_imports_no_other_question():
    code = (
        "import sys; from planner.cli.main import run; run('search gpt2 --device a100 --gpus 1'.split());"
        "print([m for m in sys.modules if m.endswith(('.sizing', '.why', '.longest', 'report.html', '.profiled'))])"
    )
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "Recommended" in out and out.endswith("[]\n")


def test_a_count_with_a_thousands_comma_is_not_read_as_two(search):
    assert "write 16384" in search("--gpus", "16,384").err
    assert counts("", "64,512") == [64, 512]


def test_a_deadline_alone_finds_the_count(search):
    sizing = search("--tokens", "1T", "--deadline", 1, "--global-batch", 4096, "--json").json()["sizing"]
    days = [point["days"] for point in sizing["points"]]
    assert days[0] > 1 > days[-1] and days[sizing["cheapest"]] <= 1


def test_when_nothing_fits_the_savers_that_do_are_named(cli):
    flags = "llama3-8b", "--device", "a100", "--gpus", 1, "--global-batch", 8
    done = cli("search", *flags, "--no-optimizer-offload")
    assert done.status == 1 and "--optimizer-offload" in done.err and "--lora-rank 16" in done.err
    assert cli("search", *flags, "--optimizer-offload").status == cli("search", *flags, "--lora-rank", 16).status == 0
    assert "--lora-rank 16" in cli("estimate", *flags, "--tp", 1).out


@pytest.mark.parametrize(
    ("framework", "plain"), [("megatron", {"zero": 1}), ("torchtitan", {"tp": 1, "pp": 1, "cp": 1})]
)
def test_the_plain_choice_is_among_the_plans_shown(framework, plain):
    result = planner.search("llama3-8b", device="a100", gpus=16, seq_len=32768, framework=framework, alternatives=2)
    assert any(plain.items() <= plan.strategy.to_dict().items() for plan in (result.plan, *result.alternatives))


def test_the_next_step_is_a_command_that_works(search, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for flags in ((), ("--lora-rank", 8), ("--framework", "generic")):
        words = search("--gpus", 2, "-o", "plan.yaml", *flags).out.rpartition("Next: planner ")[2].split()
        assert cli(*words).status == 0
