"""From a plan and the options to what is searched: the space, and the knobs that the input leaves open."""

from collections.abc import Callable

from planner.frameworks.export import job_refusals, own_format
from planner.optimize.objective import Objective
from planner.optimize.result import Options
from planner.plan import Plan
from planner.scenarios import scenario_of
from searchspaces.knobs import ACTIVATION_OFFLOAD, KNOBS, Choice, Knob, changes, offloaded, with_choices
from searchspaces.layouts import Layouts
from searchspaces.refusal import refusal
from searchspaces.space import Space
from searchspaces.variants import Variants
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.scenario import Scenario
from simulator.soundness import check_job


def objective_of(plan: Plan, options: Options, hook: Hook | None) -> Objective:
    scenario = scenario_of(plan, hook)
    check_job(scenario)
    knobs: dict[Knob, list[Choice | None]] = {}
    for knob in KNOBS:
        if knob is ACTIVATION_OFFLOAD and plan.job.activation_offload:
            knobs[knob] = [*_offload_shares(scenario, options.space)]
        elif knob.reach != "last resort" and is_open(plan, knob) and (choices := usable_choices(scenario, knob)):
            knobs[knob] = [None, *choices]
    if ACTIVATION_OFFLOAD in knobs and not plan.job.activation_offload:
        knobs[ACTIVATION_OFFLOAD] = [None, *_offload_shares(scenario, options.space)]

    layouts = Layouts(scenario, options.space, Variants(scenario, knobs, acceptance(scenario)))
    if not layouts.size:
        raise InputError(refusal(scenario, options.space))
    rules = layouts.rules
    return Objective(plan, hook, layouts, rules.finest_recompute if options.per_stage_recompute else rules.recompute)


def is_open(plan: Plan, knob: Knob) -> bool:
    """A saved plan states every key, and a launch script every key that it has a flag for, set or not."""
    stated = plan.job.model_fields_set - {key.removeprefix("job.") for key in plan.assumed}
    return stated.isdisjoint(knob.keys)


def usable_choices(scenario: Scenario, knob: Knob) -> list[Choice]:
    """None for a framework without an export: nothing could tell it of the choice."""
    if own_format(scenario.framework) is None:
        return []
    accepts = acceptance(scenario)
    choices = [choice for choice in knob.choices(scenario) if changes(choice, scenario.job)]
    return [choice for choice in choices if accepts(with_choices(scenario, [choice]))]


def acceptance(scenario: Scenario) -> Callable[[Scenario], bool]:
    """Whether the framework and its export refuse no more of a variant than they do of the job itself."""
    refused = set(job_refusals(scenario))
    return lambda variant: refused.issuperset(job_refusals(variant))


def last_resorts(plan: Plan, hook: Hook | None) -> list[Choice]:
    scenario = scenario_of(plan, hook)
    knobs = [knob for knob in KNOBS if knob.reach == "last resort" and is_open(plan, knob)]
    return [choice for knob in knobs for choice in usable_choices(scenario, knob)]


def _offload_shares(scenario: Scenario, space: Space) -> list[Choice]:
    if listed := space.values.get("activation_offload_share"):
        return [offloaded(share) for share in sorted(listed)]
    return ACTIVATION_OFFLOAD.choices(scenario)
