"""From a plan to the simulator's input, and back to a plan with its prediction."""

from planner import catalog
from planner.plan import Plan
from searchspaces.rules import objections
from simulator.errors import InputError
from simulator.estimate import predict
from simulator.layers.hook import Hook
from simulator.scenario import Scenario
from simulator.soundness import settle


def scenario_of(plan: Plan, hook: Hook | None = None) -> Scenario:
    if plan.hook and (hook is None or hook.name != plan.hook):
        raise InputError(f"the plan was made with the hook {plan.hook!r}; give its file with --hook")
    given = plan.cluster.device
    device = catalog.device(given) if isinstance(given, str) else given
    constants = catalog.constants(device, plan.framework)
    calibrated = plan.calibration is not None and plan.calibration.device == device.name
    return Scenario(
        plan.model,
        plan.job,
        plan.cluster,
        device,
        catalog.framework(plan.framework),
        catalog.scaled(constants, plan.calibration.factors) if plan.calibration else constants,
        hook or Hook(),
        device_validated=calibrated or given in catalog.fitted()["measured_devices"],
        framework_validated=plan.framework in catalog.fitted()["measured_frameworks"],
        margin_gib=plan.margin_gib,
    )


def priced(plan: Plan, hook: Hook | None = None) -> Plan:
    """The plan with its layer split written out, and its prediction."""
    scenario = scenario_of(plan, hook)
    strategy = settle(scenario, plan.chosen)
    return plan.replace(
        strategy=strategy,
        predicted=predict(scenario, strategy),
        objections=tuple(objections(scenario, strategy)),
        hook=hook.name if hook else None,
    )
