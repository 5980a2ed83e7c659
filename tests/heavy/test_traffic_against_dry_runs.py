"""The frameworks' own steps judge what a layer sends and multiplies in a whole step, with recompute and accumulation.

On a machine where only the links take time, the estimate's step time counts bytes. Where only the matmuls do, it counts
FLOPs. Each plan runs with two depths, and the difference is one layer without the ends of the model.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import planner
from planner.scenarios import scenario_of
from planner.trials.verify import WORKER_ENVIRONMENT
from simulator.spec import Constants
from simulator.step.estimate import Step

pytestmark = pytest.mark.heavy

DRIVER = Path(__file__).parent / "drivers" / "record_traffic.py"
OLD_TORCHTITAN = Path(sys.prefix) / "torchtitan-0.2.2"
DEPTHS = (2, 3)
GPUS = 8
BOUNDLESS = 1e12
NONE = ("_s", "_ramp_depth", "_ramp_rows", "_ramp_tokens", "_launches", "idle_tile_weight", "straggler_share")
WHOLE = ("_efficiency", "_share", "_factor", "_speedup", "_exposed")
IDEAL = {name: 1 for name in Constants._fields if name.endswith(WHOLE)}
IDEAL |= {name: 0 for name in Constants._fields if name.endswith(NONE)}
IDEAL |= {"flash2_efficiency": BOUNDLESS}

NEW = {"framework": "torchtitan", "framework_version": "0.4.0"}
OLD = {"framework": "torchtitan", "framework_version": "0.2.2"}
TRAINER = {"framework": "transformers"}
DEEPSPEED = {"framework": "transformers-deepspeed"}
FULL = {"recompute_layers": "all"}
PER_OP = {"recompute_modules": "per_op"}
HYBRID = {"zero_group": 4, "micro_batches": 2}
CASES = {
    "tp, full recompute": ("qwen3-32b", NEW | FULL | {"tp": 4}),
    "tp, per_op": ("llama3-8b", NEW | PER_OP | {"tp": 4}),
    "tp without sp, per_op": ("llama3-8b", NEW | PER_OP | {"tp": 4, "sequence_parallel": False}),
    "cp by all-gather": ("llama3-8b", NEW | FULL | {"cp": 4, "cp_mode": "all_gather"}),
    "cp by all-to-all": ("llama3-8b", NEW | PER_OP | {"cp": 4, "cp_mode": "a2a"}),
    "latent attention, tp, ep": ("deepseek-v2-lite", NEW | PER_OP | {"tp": 2, "ep": 4}),
    "latent attention, cp, ep": ("deepseek-v2-lite", NEW | FULL | {"cp": 4, "cp_mode": "all_gather", "ep": 4}),
    "old tp, per_op": ("llama3-8b", OLD | PER_OP | {"tp": 4}),
    "old tp, ep": ("qwen3-30b-a3b", OLD | FULL | {"tp": 2, "ep": 4}),
    "old hsdp": ("llama3-8b", OLD | HYBRID),
    "hsdp": ("llama3-8b", TRAINER | FULL | HYBRID),
    "hsdp without sync": ("llama3-8b", TRAINER | HYBRID | {"sync_each_batch": False}),
    "fsdp stage 2": ("llama3-8b", TRAINER | {"zero": 2, "micro_batches": 2}),
    "fsdp stage 2, lora": ("llama3-8b", TRAINER | FULL | {"zero": 2, "lora_rank": 16}),
    "lora": ("llama3-8b", TRAINER | FULL | {"lora_rank": 16}),
    "deepspeed stage 2": ("llama3-8b", DEEPSPEED | FULL | {"zero": 2, "micro_batches": 2}),
    "deepspeed stage 3": ("llama3-8b", DEEPSPEED | FULL),
}
# Its first step only learns the order of the modules, and gathers weights more often than the later ones.
UNSETTLED_TRAFFIC = ("deepspeed stage 3",)


def plan_of(case, layers):
    preset, given = CASES[case]
    settings = {"device": "h100", "gpus": GPUS, "seq_len": 8192, "tp": 1, "cp": 1, "micro_batch": 1, "zero": 3}
    settings |= {"recompute_layers": 0, "moe_routing": "balanced"} | given
    replicas = GPUS // (settings["tp"] * settings["cp"])
    settings["global_batch"] = replicas * settings.pop("micro_batches", 1)
    model = planner.load(preset, device="h100").model.replace(layers=layers)
    return planner.estimate({"model": model.to_dict()}, **settings)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """For each case, the log of each depth."""
    found = {}
    for is_old in (False, True):
        folder = tmp_path_factory.mktemp("traffic")
        cases = [case for case, (_, settings) in CASES.items() if is_old == (OLD.items() <= settings.items())]
        for case in cases:
            for layers in DEPTHS:
                plan_of(case, layers).save(folder / f"{case} {layers}.json")
        folders = filter(None, [str(OLD_TORCHTITAN), os.environ.get("PYTHONPATH")])
        path = {"PYTHONPATH": os.pathsep.join(folders)} if is_old else {}
        subprocess.run([sys.executable, DRIVER, folder], env=os.environ | WORKER_ENVIRONMENT | path, check=True)
        for case in cases:
            found[case] = [json.loads((folder / f"{case} {layers}.traffic").read_text()) for layers in DEPTHS]
    return found


def sent_bytes(log):
    """What leaves a rank. An all-reduce is a reduce-scatter and an all-gather."""
    total = 0
    for entry in log:
        if entry["kind"] != "matmul":
            rounds = 2 if entry["kind"] == "all_reduce" else 1
            total += rounds * entry["size_bytes"] * (1 - 1 / entry["ranks"])
    return total


def priced_layer_s(case, slow_part):
    """On a device where that one figure is 1, and all else is instant."""
    rates = dict.fromkeys(("bf16_tflops", "memory_gb_per_s", "link_gb_per_s"), BOUNDLESS) | {slow_part: 1}
    times_s = []
    for layers in DEPTHS:
        plan = plan_of(case, layers)
        scenario = scenario_of(plan)
        scenario = replace(scenario, device=scenario.device.replace(**rates), constants=Constants(**IDEAL))
        times_s.append(Step(scenario, plan.chosen).timing.step_s)
    return times_s[1] - times_s[0]


@pytest.mark.parametrize("case", [case for case in CASES if case not in UNSETTLED_TRAFFIC])
def test_a_layer_sends_the_bytes_that_are_priced(logs, case):
    shallow, deep = map(sent_bytes, logs[case])
    assert 1e9 * priced_layer_s(case, "link_gb_per_s") == pytest.approx(deep - shallow, rel=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_runs_the_matmuls_that_are_priced(logs, case):
    shallow, deep = (sum(entry.get("flops", 0) for entry in log) for log in logs[case])
    assert 1e12 * priced_layer_s(case, "bf16_tflops") == pytest.approx(deep - shallow, rel=0.02)
