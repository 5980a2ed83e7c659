"""The shipped constants still give the figures of docs/accuracy.md, on the published runs."""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest

import planner

PAGE = (Path(__file__).parents[2] / "docs/accuracy.md").read_text(encoding="utf-8")


def test_the_fitted_errors_on_the_page(shared):
    errors = defaultdict(list)
    for path in sorted((shared / "measured").glob("*.jsonl")):
        for run in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            if time_s := run["measured"].get("step_time_s"):
                error = abs(planner.estimate(run).predicted.step_time_s / time_s - 1)
                errors[run["meta"]["tier"], run["meta"]["source"]].append(100 * error)
    for tier in ("main", "extra"):
        sources = [own for (own_tier, _), own in errors.items() if own_tier == tier]
        runs, fitted = re.search(rf"\*\*Tier {tier}\*\* \| (\d+) \| [\d.]+ \| ([\d.]+) \|", PAGE).groups()
        assert sum(map(len, sources)) == int(runs)
        assert mean(map(mean, sources)) == pytest.approx(float(fitted), abs=0.15)


def test_deepseeks_own_run_which_is_in_no_fit():
    """19.93 s, from arXiv 2505.09343, table 4. DualPipe on 16 ranks has the stages of DualPipeV on 8."""
    plan = planner.estimate(
        "deepseek-v3",
        framework="megatron",
        device="h800",
        gpus=2048,
        seq_len=4096,
        global_batch=15360,
        precision="fp8",
        fp8_recipe="blockwise",
        optimizer_dtype="bf16",
        moe_dispatcher="deepep",
        fp8_dispatch=True,
        pp=8,
        vpp=2,
        schedule="dualpipev",
        ep=64,
        overlap_ep=True,
        recompute_modules="layernorm,mla_up_proj,moe_act",
    )
    assert plan.predicted.step_time_s == pytest.approx(19.93, rel=0.15)


def test_an_old_trainers_memory_once_its_release_and_settings_are_given(shared):
    """fms-acceleration ran transformers 4 with foreach Adam and FSDP1, which its rows do not state."""
    lines = (line for path in (shared / "measured").glob("*.jsonl") for line in path.read_text("utf-8").splitlines())
    errors = []
    for run in (json.loads(line) for line in lines if "fms-acceleration" in line):
        if gib := run["measured"].get("peak_allocated_gib"):
            plan = planner.estimate(run, framework_version="4.45.2", fused_optimizer=False)
            errors.append(abs(plan.predicted.peak_allocated_gib / gib - 1))
    assert len(errors) == 38
    assert mean(errors) < 0.07
