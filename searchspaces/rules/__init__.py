"""Each framework's rules stand in a file of its name, as `RULES`. A hyphen in the name is an underscore there."""

from collections.abc import Container
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from searchspaces.rules.rules import Rules, check_support
from simulator.errors import InputError
from simulator.scenario import Scenario
from simulator.spec import Strategy

__all__ = ["Rules", "job_objections", "objections", "rules_of", "without_idle_overlaps"]


@cache
def rules_of(framework: str) -> Rules:
    module = f"{__package__}.{framework.replace('-', '_')}"
    if find_spec(module) is None:
        raise InputError(f"the framework {framework} has no rules; write them in {module.replace('.', '/')}.py")
    rules: Rules = import_module(module).RULES
    return rules


def objections(scenario: Scenario, strategy: Strategy, *, to_export: bool = True) -> list[str]:
    """Why the scenario's framework would refuse an arithmetically sound strategy, or no export could write it."""
    rules = rules_of(scenario.framework.name)
    if not to_export and (rules.unexported_schedules or rules.unexported_zeros):
        schedules = rules.schedules + rules.unexported_schedules
        zeros = rules.zeros + rules.unexported_zeros
        hybrid = rules.hybrid_sharding or strategy.zero in rules.unexported_zeros
        rules = replace(rules, schedules=schedules, zeros=zeros, hybrid_sharding=hybrid)
    return [
        *rules.check_job(scenario),
        *rules.check_dense(scenario, strategy),
        *check_support(rules, scenario, strategy),
        *rules.check_rest(scenario, strategy),
    ]


def job_objections(scenario: Scenario) -> list[str]:
    """Those of the objections that hold for every strategy, such as a dispatcher that the device lacks."""
    return list(rules_of(scenario.framework.name).check_job(scenario))


def without_idle_overlaps(scenario: Scenario, strategy: Strategy, chosen: Container[str] = ()) -> Strategy:
    """The strategy with each overlap off that would do nothing, but for those that the user has `chosen`."""
    idle = rules_of(scenario.framework.name).idle_overlaps(scenario, strategy)
    return strategy.replace(**{name: False for name in idle if getattr(strategy, name) and name not in chosen})
