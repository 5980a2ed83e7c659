"""What `estimate` writes, and cases from public bug reports."""

import inspect
import json
import re

import pytest

from planner.cli.estimate import command as estimate_command
from planner.cli.options import without_unused_settings

JOB = ["llama3-8b", "--device", "a100", "--gpus", "8", "--global-batch", "64", "--pp", "2"]
TINY = {"layers": 4, "hidden": 1024, "ffn_hidden": 4096, "heads": 16, "vocab": 32768}


@pytest.mark.parametrize("name", ["plan.yaml", "plan.json"])
def test_a_saved_plan_repeats_its_estimate(cli, tmp_path, name):
    first = cli("estimate", *JOB, "--margin", 3, "-o", tmp_path / name, "--json").json()
    assert cli("estimate", tmp_path / name, "--json").json() == first


def test_the_json_reads_back_with_its_advice_and_explanation(cli, tmp_path):
    first = cli("estimate", *JOB, "--micro-batch", 8, "--explain", "--json")
    (tmp_path / "plan.json").write_text(first.out)
    assert first.json()["advice"]["suggestions"]
    assert cli("estimate", tmp_path / "plan.json", "--explain", "--json").json() == first.json()


def test_without_a_strategy_it_says_what_to_do(cli):
    done = cli("estimate", "llama3-8b", "--device", "a100")
    assert done.status == 2
    assert "--tp" in done.err
    assert "planner search" in done.err
    assert "--runs" in cli("estimate").err


def test_explain_is_narrowed_and_saved(cli, tmp_path):
    done = cli("estimate", *JOB, "--stage", 1, "-o", tmp_path / "why", "--json")
    assert done.json()["explain"]["stage"] == 1
    assert sorted(path.name for path in (tmp_path / "why").iterdir()) == ["compute_result.json", "mem_result.json"]
    assert len(cli("estimate", *JOB, "--explain").out) > 2 * len(cli("estimate", *JOB).out)
    assert cli("estimate", *JOB, "--stage", 2).status == cli("estimate", *JOB, "--op", "nonesuch").status == 2


@pytest.mark.parametrize("name", ["costs.json", "costs"])
def test_layer_costs_hold_every_layer(cli, tmp_path, name):
    assert cli("estimate", *JOB, "--layer-costs", tmp_path / name).status == 0
    layers = json.loads((tmp_path / name).read_text())["layers_description"]
    assert sum(layer["nb_layer"] for layer in layers if layer["type"] == "BODY") == 32


def test_qwen_7b_is_never_offered_tp_8_and_asking_names_its_heads(cli):
    job = ["qwen2.5-7b", "--device", "a100", "--gpus", 8, "--global-batch", 8, "--seq-len", 32768]
    found = cli("search", *job, "--json").json()
    assert all(28 % plan["strategy"]["tp"] == 0 for plan in (found["plan"], *found["alternatives"]))
    refused = cli("search", *job, "--tp", 8)
    assert (refused.status, "28 heads" in refused.err) == (2, True)
    assert "28 heads" in cli("estimate", *job, "--tp", 8).err
    advice = cli("estimate", *job, "--tp", 2, "--json").json()["advice"]["suggestions"]
    assert advice
    assert not any("--tp 8" in " ".join(some["flags"]) for some in advice)


@pytest.mark.parametrize(("model", "tp"), [("llama3-8b", 16), ("qwen3-30b-a3b", 8)])
def test_tp_above_the_kv_heads_suits_megatron_and_not_torchtitan(cli, model, tp):
    job = [model, "--device", "h100", "--gpus", 32, "--global-batch", 32, "--tp", tp]
    assert cli("estimate", *job, "--json").json()["objections"] == []
    assert "KV heads" in cli("estimate", *job, "--framework", "torchtitan", "--zero", 3).err
    refused = cli("search", *job, "--framework", "torchtitan")
    assert (refused.status, "KV heads" in refused.err) == (2, True)


def test_seven_gpus_get_a_layout_that_works_and_the_nearest_batches(cli):
    job = ["llama3.2-1b", "--device", "a100", "--gpus", 7, "--global-batch", 256, "--seq-len", 2048]
    found = cli("search", *job, "--json").json()
    assert (found["plan"]["strategy"]["pp"], found["plan"]["objections"]) == (7, [])
    assert found["search"]["better_batches"] == [252, 259]
    refused = cli("estimate", *job, "--dp", 7)
    assert refused.status == 2
    assert re.search("252.*259", refused.err)


def test_dp_traffic_leaves_the_node_when_tp_fills_it(cli):
    def dp_s(gpus, tp, gbit):
        flags = ["--gpus", gpus, "--tp", tp, "--inter-node-gbit-per-gpu", gbit, "--no-overlap-dp", "--json"]
        return cli("estimate", "llama3-8b", "--device", "a100", *flags).json()["predicted"]["time_by_cause_s"]["dp"]

    assert dp_s(16, 8, 25) > 4 * dp_s(16, 8, 200)
    assert dp_s(8, 4, 25) == dp_s(8, 4, 200)


@pytest.mark.parametrize("tp", [2, 8])
def test_tp_does_not_shard_norm_weights(cli, tmp_path, tp):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY))
    plan = cli("estimate", tmp_path / "tiny.json", "--device", "a100", "--gpus", tp, "--tp", tp, "--json").json()
    matrices = 4 * (4 * 1024 * 1024 + 3 * 1024 * 4096) + 2 * 32768 * 1024
    norms = (2 * 4 + 1) * 1024
    assert plan["predicted"]["memory_by_rank"][0]["weights_gib"] * 2**30 == pytest.approx(2 * (matrices / tp + norms))


def test_only_the_settings_in_use_get_flags_unless_one_is_unknown():
    def names(*arguments):
        return set(inspect.signature(without_unused_settings(estimate_command, list(arguments))).parameters)

    lean = names("llama3-8b", "--seq-len=512", "--tp", "2", "--fit", "--json")
    assert {"seq_len", "tp", "fit", "runs"} <= lean and "pp" not in lean
    assert "pp" in names("--help") and "pp" in names("--tp", "2", "--ppp", "2")
