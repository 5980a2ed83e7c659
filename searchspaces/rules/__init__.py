"""Each framework's rules stand in a file of its name, as `RULES`. A hyphen in the name is an underscore there."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from searchspaces.rules.rules import Rules, check_support
from simulator.errors import InputError
from simulator.scenario import Scenario
from simulator.spec import Strategy

__all__ = ["Rules", "objections", "rules_of"]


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
        schedules, zeros = rules.schedules + rules.unexported_schedules, rules.zeros + rules.unexported_zeros
        hybrid = rules.hybrid_sharding or strategy.zero in rules.unexported_zeros
        rules = replace(rules, schedules=schedules, zeros=zeros, hybrid_sharding=hybrid)
    return [
        *rules.check_dense(scenario, strategy),
        *check_support(rules, scenario, strategy),
        *rules.check_rest(scenario, strategy),
    ]
