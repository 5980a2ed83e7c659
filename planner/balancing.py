"""The balancer's problem for a pipeline whose degrees are fixed, whether it comes from a plan or from a profile."""

from typing import Literal, NamedTuple

from planner.plan import Plan
from planner.scenarios import scenario_of
from searchspaces.rules import objections, rules_of
from searchspaces.rules.rules import Granularity
from simulator.cost.table import Table
from simulator.layers.hook import Hook
from simulator.soundness import checked_strategy
from simulator.step.estimate import Step
from simulator.step.headroom import headroom

# In the order in which a stage's layers take them. MindFormers counts each from the stage's first layer.
OptionName = Literal["full", "both", "selective", "communication", "none"]
Recompute = Granularity | Literal["none"]


class Problem(NamedTuple):
    table: Table
    limits_bytes: tuple[float, ...]  # by rank
    options: tuple[OptionName, ...] = ("full", "none")  # of each row
    recompute: Recompute = "stage"
    finest_recompute: Recompute = "stage"  # with `--per-stage-recompute`
    empty_ends: bool = True
    real_times: bool = True  # False: the table's times are in a profile's own unit


def problem_of(plan: Plan, hook: Hook | None = None) -> Problem:
    """All of the plan's strategy stays, but for its layer split and its whole-layer recompute."""
    scenario = scenario_of(plan, hook)
    rules = rules_of(plan.framework)
    bare = plan.chosen.replace(layers_per_stage=None, encoder_layers_per_stage=None, recompute_layers=0)
    step = Step(scenario, checked_strategy(scenario, bare))
    room = headroom(scenario, step.costing.grid, bare.pp)
    limits = tuple(room.safe_limit_bytes(has_head=bare.stages - 1 in own) for own in step.table.stages_by_rank)
    refused = set(objections(scenario, bare.replace(recompute_layers="all"))) - set(objections(scenario, bare))
    problem = Problem(step.table, limits, empty_ends=rules.empty_ends)
    if refused or (bare.recompute_modules and not rules.mixes_recompute):
        return problem._replace(recompute="none", finest_recompute="none")
    return problem._replace(recompute=rules.recompute, finest_recompute=rules.finest_recompute)
