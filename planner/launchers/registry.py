"""The export formats, and the checks that a plan passes on its way to any of them."""

from dataclasses import replace

from planner.launchers import megatron
from planner.launchers.target import Export, Run, Target, effective_job
from planner.plan import Plan
from planner.scenarios import scenario_of
from searchspaces.rules import objections
from simulator.errors import InputError
from simulator.estimate import predict
from simulator.layers.hook import Hook
from simulator.soundness import settle
from simulator.spec.record import suggest

__all__ = ["TARGETS", "Export", "export"]

TARGETS: dict[str, Target] = {
    "megatron": megatron.TARGET,
}


def export(plan: Plan, target: str, hook: Hook | None = None) -> Export:
    """The plan in a launcher's format, or an InputError that lists what the launcher cannot express."""
    name = target.strip().lower()
    if name not in TARGETS:
        raise InputError(f"there is no launcher named {target!r}; {suggest(name, TARGETS)}")
    writer = TARGETS[name]
    scenario = scenario_of(plan.replace(framework=writer.framework), hook)
    strategy = settle(scenario, plan.chosen)
    if reasons := [*writer.refusals(scenario), *objections(scenario, strategy)]:
        advice = f". `planner search --framework {writer.framework}` plans within its rules"
        raise InputError(
            f"{name} cannot express this plan: {'; '.join(reasons)}{advice * (plan.framework != writer.framework)}"
        )
    warnings = []
    if plan.framework != writer.framework:
        warnings.append(
            f"the plan's figures are for {plan.framework}; "
            f"`planner estimate --framework {writer.framework}` gives those for this export"
        )
    predicted = predict(scenario, strategy)
    if not predicted.fits:
        warnings.append(f"the plan does not fit in the memory of {scenario.device.name}; `planner estimate` says why")
    elif not predicted.safe:
        warnings.append("the plan fits, but with less memory to spare than its margin")
    written = writer.write(Run(replace(scenario, job=effective_job(scenario)), strategy))
    return replace(written, warnings=(*warnings, *written.warnings))
