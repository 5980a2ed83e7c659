"""What a user should know beside the winner: what else would gain, and what would make it lose."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from planner.optimize.balance.balancer import Budget
from planner.optimize.objective import Objective, Solved
from planner.optimize.problem import acceptance, is_open, usable_choices
from planner.optimize.result import Reversal, Suggestion
from planner.optimize.savers import flag_words
from planner.plan import Plan
from planner.scenarios import scenario_of
from searchspaces.knobs import KNOBS, Choice, job_settings, strategy_settings, with_choices
from searchspaces.layouts import Layouts, divisors
from searchspaces.rules import objections
from simulator.layers.hook import Hook
from simulator.scenario import Scenario
from simulator.step.estimate import Step

WORTH_SAYING = 0.01  # of the step
QUICK_GAP = 0.005
QUICK_BUDGET = Budget(rounds=6, solver_s=0.3, replays=4, solves_after_listing=False)
SLOWER = 2  # a network or a host that is this many times slower than assumed is not rare
HOST_CONSTANTS = ("launch_s", "expert_launch_s")
LATENCY_CONSTANTS = ("ring_step_s",)
SAVES_ONLY_MEMORY = ("activations", "last resort")
CLEAR_LOSS = 1.02  # times a runner-up's step
FP8 = Choice("fp8", "fp8", (("precision", "fp8"),))


def per_stage_gain(objective: Objective, winner: Solved) -> float | None:
    """What a count of recomputed layers for each rank would gain on the winner's layout, if it is worth saying."""
    layouts = objective.layouts
    finest = layouts.rules.finest_recompute
    assert winner.strategy
    if finest == objective.granularity or winner.strategy.pp == 1 or layouts.module_sets[0]:
        return None
    layout = winner.layout.without_modules()
    cutoff_s = winner.step_s / (1 + WORTH_SAYING)
    if objective.roomy_bound_s(layout, cutoff_s) >= cutoff_s:
        return None  # memory is not what holds it back
    finer = Objective(objective.plan, objective.hook, layouts, finest, objective.tables)
    solved = finer.solve(layout, QUICK_GAP, cutoff_s, QUICK_BUDGET)
    gain = _shown_step_s(objective, winner) / _shown_step_s(finer, solved) - 1
    return gain if gain >= WORTH_SAYING else None


def _shown_step_s(objective: Objective, solved: Solved) -> float:
    """As `estimate` gives it. The search corrects whole layouts, but a plan that was run has a time of its own."""
    if solved.strategy is None or not objective.measurements(solved.layout.choices):
        return objective.without_handicap_s(solved.layout, solved.step_s)
    predicted = objective.plan_of(solved).predicted
    assert predicted
    return predicted.step_time_s


def better_batches(gpus: int, batch: int) -> tuple[int, ...]:
    """A prime factor of the device count that the batch lacks can never be data-parallel."""
    lacking = gpus
    while (common := math.gcd(lacking, batch)) > 1:
        lacking //= common
    if lacking == 1:
        return ()
    step = lacking * math.gcd(gpus, batch)
    if step > batch:
        step = lacking
    below = batch // step * step
    return (below, below + step) if below else (step,)


def suggestions(objective: Objective, winner: Solved) -> list[Suggestion]:
    """For each knob that the input fixes, and for fp8: the gain on the winner's layout. A new search may gain more."""
    scenario = objective.layouts.variants.scenario_of(winner.layout.choices)
    fixed = [knob for knob in KNOBS if knob.reach not in SAVES_ONLY_MEMORY and not is_open(objective.plan, knob)]
    groups = [usable_choices(scenario, knob) for knob in fixed]
    has_fp8 = scenario.device.fp8_tflops and scenario.job.precision == "bf16" and not scenario.job.lora_rank
    if has_fp8 and acceptance(scenario)(with_choices(scenario, [FP8])):
        groups.append([FP8])

    winner_s = _shown_step_s(objective, winner)
    found = []
    for choices in groups:
        gains = {choice: winner_s / _step_with_s(objective, winner, choice) - 1 for choice in choices}
        best = max(gains, key=gains.__getitem__, default=None)
        if best and gains[best] >= WORTH_SAYING:
            changed = {key: value for key, value in job_settings([best]).items() if getattr(scenario.job, key) != value}
            flags = " ".join(word for key, value in changed.items() for word in flag_words(key, value))
            found.append(Suggestion(flags, round(gains[best], 4), changes_numerics=best is FP8, library=best.library))
    return sorted(found, key=lambda suggestion: (suggestion.changes_numerics, -suggestion.gain))


def _step_with_s(objective: Objective, winner: Solved, choice: Choice) -> float:
    """The winner's layout under one more choice, with its recompute and its split chosen anew."""
    job = objective.job_with((*winner.layout.choices, choice))
    other = Objective(
        job, objective.hook, Layouts(scenario_of(job, objective.hook), objective.layouts.space), objective.granularity
    )
    kept = tuple(some for some in (*winner.layout.choices, choice) if strategy_settings([some]))
    layout = winner.layout._replace(recompute_modules=(), choices=kept)
    cutoff_s = objective.without_handicap_s(winner.layout, winner.step_s) / (1 + WORTH_SAYING)
    for bound_s, leaf in sorted(other.leaves(layout), key=lambda pair: pair[0]):
        handicap = other.caution.factor(leaf)  # bounds and solutions include it, and a gain must not
        if bound_s < handicap * cutoff_s and other.split_rules(leaf):
            return _shown_step_s(other, other.solve(leaf, QUICK_GAP, handicap * cutoff_s, QUICK_BUDGET))
    return math.inf


def reversals(objective: Objective, winner: Plan, runners_up: Sequence[Plan]) -> Iterator[Reversal]:
    """The conditions under which a runner-up would clearly beat the winner."""
    assert winner.predicted
    for cause, slowed in (("network", _slower_network), ("host", _slower_host)):
        if cause == "network" and winner.cluster.gpus <= winner.cluster.nvlink_domain:
            continue
        own_s = _slowed_step_s(winner, slowed, objective.hook)
        times_s = {
            place: _slowed_step_s(other, slowed, objective.hook)
            for place, other in enumerate(runners_up)
            # Slowing never speeds a plan up. One that is faster already lost to a handicap, and is no reversal.
            if other.predicted and winner.predicted.step_time_s <= other.predicted.step_time_s < own_s / CLEAR_LOSS
        }
        place = min(times_s, key=times_s.__getitem__, default=None)
        if place is not None and CLEAR_LOSS * times_s[place] < own_s:
            yield Reversal(cause, place, round(own_s / times_s[place] - 1, 4))


def _slowed_step_s(plan: Plan, slowed: Callable[[Scenario], Scenario], hook: Hook | None) -> float:
    """With the correction that a calibration's runs made to the plan's own time."""
    predicted = plan.predicted
    assert predicted
    correction = predicted.step_time_s / (predicted.simulated_step_time_s or predicted.step_time_s)
    return correction * Step(slowed(scenario_of(plan, hook)), plan.chosen).timing.step_s


def _slower_network(scenario: Scenario) -> Scenario:
    cluster = scenario.cluster
    cluster = cluster.replace(inter_node_gbit_per_gpu=cluster.inter_node_gbit_per_gpu / SLOWER)
    return replace(scenario, cluster=cluster).calibrated(dict.fromkeys(LATENCY_CONSTANTS, SLOWER))


def _slower_host(scenario: Scenario) -> Scenario:
    return scenario.calibrated(dict.fromkeys(HOST_CONSTANTS, SLOWER))


def limits_touched(objective: Objective, winner: Plan) -> dict[str, int]:
    """For each degree at which the winner has the largest value that `auto` tries: the next that is legal."""
    layouts = objective.layouts
    strategy = winner.chosen.replace(layers_per_stage=None, encoder_layers_per_stage=None, recompute_layers=0)
    scenario = scenario_of(winner, objective.hook)
    larger = {
        "tp": [tp for tp in divisors(strategy.tp * strategy.dp) if tp > strategy.tp],
        "etp": [etp for etp in divisors(layouts.gpus // (strategy.pp * strategy.ep)) if etp > strategy.etp > 1],
        "vpp": [vpp for vpp in [strategy.vpp + 1] if strategy.pp > 1 and strategy.pp * vpp <= layouts.layers],
    }
    touched = {}
    for name, limit in layouts.limits.items():
        if name in layouts.space.values or not larger[name] or larger[name][0] <= limit:
            continue
        changes: dict[str, int | str] = {name: larger[name][0]}
        if name == "vpp":
            changes["schedule"] = "interleaved"
        is_deepest = name != "vpp" or strategy.schedule in ("1f1b", "interleaved")
        if is_deepest and not objections(scenario, strategy.replace(**changes)):
            touched[name] = larger[name][0]
    return touched
