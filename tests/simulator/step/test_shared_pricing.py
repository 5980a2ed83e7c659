"""Estimates of jobs that differ only in size share their parts. That must never show in a figure."""

from itertools import product

import pytest

import planner
from planner.scenarios import scenario_of
from simulator.cost.costing import Costing
from simulator.cost.passes import Passes
from simulator.step.estimate import Step


@pytest.mark.parametrize("device", ["h100", "gb200"])
def test_a_job_costs_the_same_whichever_sizes_of_it_came_before(device):
    strategy = {"tp": 3, "ep": 2, "pp": 1, "overlap_ep": True}  # three ranks straddle nodes only in a larger cluster
    for gpus, rounds in product((6, 24, 72, 144), (1, 8)):
        plan = planner.estimate("mixtral-8x22b", device=device, gpus=gpus, global_batch=rounds * gpus, **strategy)
        scenario = scenario_of(plan)
        alone = Step(scenario, plan.strategy, Costing.of(Passes(scenario), plan.strategy))
        assert Step(scenario, plan.strategy).table == alone.table, (gpus, rounds)
