"""A machine of round numbers, on which each term of the time model can be worked out by hand."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import planner
from planner.scenarios import scenario_of
from simulator.soundness import checked_strategy
from simulator.spec import Constants
from simulator.step.estimate import Step

DEVICE = {
    "name": "round",
    "generation": "hopper",
    "bf16_tflops": 100,
    "fp8_tflops": 200,
    "fp4_tflops": 400,
    "memory_gib": 1000,
    "memory_gb_per_s": 1000,
    "link_gb_per_s": 100,
    "host_gb_per_s": 10,
    "inter_node_gbit_per_gpu": 80,  # 10 GB/s
}
MODEL = {"layers": 4, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 1024}
# Everything runs at the datasheet's rate, nothing has a latency, the host is instant, and overlap is free.
NONE = (
    "_s",
    "_exposed",
    "_ramp_depth",
    "_ramp_rows",
    "_ramp_tokens",
    "_launches",
    "idle_tile_weight",
    "straggler_share",
)
WHOLE = ("_efficiency", "_share", "_factor", "_speedup")
IDEAL = {name: 1 for name in Constants._fields if name.endswith(WHOLE)}
IDEAL |= {name: 0 for name in Constants._fields if name.endswith(NONE)}
IDEAL |= {"attention_backward_factor": 2.5, "host_sharpness": 1, "synced_host_sharpness": 1}


@pytest.fixture
def ideal():
    """Prices a plan on that machine. Keywords are constants, or else settings of the plan."""

    def price(model=None, device=None, **given):
        constants = {name: given.pop(name) for name in list(given) if name in Constants._fields}
        settings = {"gpus": 1, "seq_len": 2048, "global_batch": 1, "tp": 1, "zero": 0} | given
        plan = planner.load({"model": MODEL | (model or {})}, device=DEVICE | (device or {}), **settings)
        scenario = replace(scenario_of(plan), constants=Constants(**IDEAL | constants))
        step = Step(scenario, checked_strategy(scenario, plan.strategy))
        layer = step.costing.body[-1]
        passes = step.costing.passes
        priced = [each for part in layer.kind.parts for each in passes.priced_ops(part, step.costing.grid)]
        return SimpleNamespace(
            step=step,
            step_s=step.timing.step_s,
            causes=step.time_by_cause(),
            forward=layer.totals.forward,
            backward=layer.totals.backward,
            state=layer.state,
            ops={each.op.name: each for each in priced},
        )

    return price
