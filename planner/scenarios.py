"""From a plan to the simulator's input, and back to a plan with its prediction."""

from collections.abc import Sequence
from functools import lru_cache

from planner import catalog
from planner.inputs.hooks import require_hook
from planner.plan import RUNS_THAT_VALIDATE, Plan
from searchspaces.rules import objections
from simulator.layers.hook import NO_HOOK, Hook
from simulator.scenario import Scenario
from simulator.soundness import checked_strategy
from simulator.spec import Constants, Device, Strategy
from simulator.step.estimate import predict_all
from simulator.step.prediction import Prediction


@lru_cache(maxsize=64)
def _shipped_constants(device: str | Device, framework: str) -> Constants:
    return catalog.fitted().constants(catalog.device_of(device), framework)


def scenario_of(plan: Plan, hook: Hook | None = None, fitted: catalog.Fitted | None = None) -> Scenario:
    require_hook(plan.hook, hook)
    device = catalog.device_of(given := plan.cluster.device)
    constants = fitted.constants(device, plan.framework) if fitted else _shipped_constants(given, plan.framework)
    fitted = fitted or catalog.fitted()
    own = plan.calibration
    tried = bool(own and own.is_for(device.name) and own.timed_runs >= RUNS_THAT_VALIDATE)
    if own and own.memory_gib and own.is_for(device.name):
        device = device.replace(memory_gib=own.memory_gib)
    scenario = Scenario(
        plan.model,
        plan.job,
        plan.cluster,
        device,
        catalog.framework(plan.framework, plan.framework_version, stated="framework_version" not in plan.assumed),
        constants,
        hook or NO_HOOK,
        device_validated=tried or given in fitted.measured_devices,
        framework_validated=plan.framework in fitted.measured_frameworks,
        margin_gib=plan.margin_gib,
    )
    return scenario.calibrated(own.factors) if own else scenario


def corrected(plan: Plan, strategy: Strategy, predicted: Prediction, hook: Hook | None) -> Prediction:
    """By any runs that the plan's calibration keeps."""
    if not (plan.calibration and plan.calibration.jobs):
        return predicted
    from planner.measurements import Measurements

    return Measurements.of(plan, hook).corrected(strategy, predicted)


def priced(plan: Plan, hook: Hook | None = None) -> Plan:
    """The plan with its layer split written out, and its prediction."""
    return all_priced([plan], hook)[0]


def all_priced(plans: Sequence[Plan], hook: Hook | None = None) -> list[Plan]:
    """`priced` for each, and faster than one at a time."""
    scenarios = [scenario_of(plan, hook) for plan in plans]
    strategies = [checked_strategy(scenario, plan.chosen) for scenario, plan in zip(scenarios, plans, strict=True)]
    cases = list(zip(scenarios, strategies, strict=True))
    predictions = predict_all(cases)
    refusals = [tuple(objections(scenario, strategy, to_export=False)) for scenario, strategy in cases]
    return [
        plan.replace(
            strategy=strategy,
            predicted=corrected(plan, strategy, predicted, hook),
            objections=refused,
            hook=hook.name if hook else None,
        )
        for plan, strategy, predicted, refused in zip(plans, strategies, predictions, refusals, strict=True)
    ]
