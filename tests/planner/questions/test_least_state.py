import pytest

import planner
from planner.questions import advice
from planner.questions.least_state import least_state_gib
from planner.scenarios import scenario_of
from simulator.layers.counts import count_parameters

JOBS = [
    {},
    {"optimizer": "adam8bit", "master_weights": "none"},
    {"optimizer": "muon", "optimizer_dtype": "bf16"},
    {"lora_rank": 8, "base_weights": "nf4"},
    {"precision": "fp8", "fp8_param_gather": True},
    {"optimizer_offload": True},
    {"optimizer_offload": True, "weight_offload": True},
    {"objective": "dpo"},
    {"precision": "fp8"},
]


@pytest.mark.parametrize("framework", ["megatron", "transformers", "transformers-deepspeed"])
@pytest.mark.parametrize("job", JOBS)
def test_the_floor_is_below_what_full_sharding_needs(framework, job):
    plan = planner.estimate("llama3.1-405b", device="h100", gpus=8, zero=3, seq_len=128, framework=framework, **job)
    floor_gib = least_state_gib(scenario_of(plan, None), count_parameters(plan.model).parameters)
    rank = plan.predicted.memory_by_rank[0]
    assert floor_gib <= rank.allocated_gib
    if not job:  # fp32 weights or masters, and two fp32 moments
        assert floor_gib >= 12 * 405e9 / 8 / 2**30


def test_where_the_weights_alone_overflow_only_more_gpus_are_pursued(monkeypatch):
    plan = planner.estimate("deepseek-v3", device="h100", gpus=8, tp=1)
    changes_on_eight = []
    price = advice._Adviser.price

    def counted(self, base, remedy, variant):
        if variant.cluster.gpus == 8:
            changes_on_eight.append(len(base.remedies) + 1)
        return price(self, base, remedy, variant)

    monkeypatch.setattr(advice._Adviser, "price", counted)
    fixes = advice.advise(plan, accepts=lambda other: not other.job.weight_offload)
    assert [fix.dearest.name for fix in fixes] == ["gpus"]
    assert set(changes_on_eight) == {1}
