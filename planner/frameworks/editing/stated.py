"""What a file says now, as a run to set beside the plan's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from planner.frameworks.scripts.agreement import is_from_branches
from planner.frameworks.writing.target import Run, effective_job
from planner.inputs.huggingface.quantised import with_stored_type
from planner.inputs.loading import complete, gather
from planner.plan import SECTIONS, Plan
from planner.scenarios import scenario_of
from searchspaces.rules.rules import parts_of
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.soundness import default_split
from simulator.spec import Model, Strategy

_SIZES = ("layers", "hidden", "ffn_hidden", "heads", "kv_heads")


@dataclass(frozen=True)
class Stated:
    """A file's own plan. Where the file leaves a value open, the plan that is being applied has lent it."""

    plan: Plan
    unknown: Mapping[str, str]  # those values, each with the reason
    model: Mapping[str, Any]  # as the file has it; `plan` has that of the plan that is being applied


def read_stated(path: Path, plan: Plan, caller_settings: Mapping[str, Any]) -> Stated:
    context = {"model": plan.model.to_dict(), "cluster": {"device": plan.cluster.to_dict()["device"]}}
    alone = gather(path, caller_settings)
    _refuse_open_model(alone.unknown)
    reading = gather([context, path], caller_settings)
    unknown = {key: why for key, why in reading.unknown.items() if key.partition(".")[0] in SECTIONS}
    planned = plan.to_dict()
    lent = {}
    for key in unknown:
        section, _, name = key.partition(".")
        lent[name] = planned[section].get(name)
    if "gpus" not in reading.values["cluster"] and "dp" not in reading.values.get("strategy", {}):
        lent["gpus"] = plan.cluster.gpus
    if any(name in lent for name in ("gpus", "tp", "pp", "cp", "ep")):  # more may follow once these are known
        sizes: dict[str, Any] = {name: lent[name] for name in ("gpus", "tp", "pp", "cp", "ep") if name in lent}
        still_unknown = gather([context, path], {**caller_settings, **sizes}).unknown
        lent = {name: value for name, value in lent.items() if name in sizes or _names_key(still_unknown, name)}
        unknown = {key: why for key, why in unknown.items() if key.partition(".")[2] in lent}
    reading = gather([context, path], {**caller_settings, **lent})
    reading = with_stored_type(replace(reading, quantisation=alone.quantisation))  # the context's model hid it
    _refuse_another_model(reading.values["model"], plan.model)
    values = {**reading.values, "model": plan.model.to_dict()}
    own = complete(replace(reading, values=values, unknown={}))
    return Stated(own.replace(hook=plan.hook), unknown, reading.values["model"])


def _names_key(keys: Mapping[str, str], name: str) -> bool:
    return any(key.partition(".")[2] == name for key in keys)


def _refuse_open_model(unknown: Mapping[str, str]) -> None:
    """A script for several models has a branch for each, and only the plan's may be edited."""
    for key in (f"model.{size}" for size in _SIZES):
        if is_from_branches(unknown.get(key, "")):
            raise InputError(f"{key} is unknown ({unknown[key]}); --arg and --env choose the branch to edit")


def _refuse_another_model(own: Mapping[str, Any], planned: Model) -> None:
    sizes = {key: (own.get(key), getattr(planned, key)) for key in _SIZES}
    if "moe" in own or planned.moe:
        sizes["experts"] = ((own.get("moe") or {}).get("experts", 0), planned.moe.experts if planned.moe else 0)
        del sizes["ffn_hidden"]  # there may be no dense layer to use it
    differing = [
        f"{key} {theirs}, not {ours}"
        for key, (ours, theirs) in sizes.items()
        if ours is not None and str(ours) != str(theirs)
    ]
    if differing:
        raise InputError(f"the plan is for another model ({'; '.join(differing)}); search with this file as the input")


def run_of(plan: Plan, hook: Hook | None) -> Run:
    """The plan as a writer takes it. Nothing is checked, since a file may hold a strategy that cannot run."""
    scenario = scenario_of(plan, hook)
    strategy = plan.strategy or Strategy(dp=plan.cluster.gpus)
    if isinstance(strategy.recompute_layers, tuple) and len(strategy.recompute_layers) != strategy.stages:
        strategy = strategy.replace(recompute_layers=max(strategy.recompute_layers))
    if len(strategy.layers_per_stage or ()) != strategy.stages:
        layers, encoder_layers = default_split(plan.model, strategy.stages)
        strategy = strategy.replace(layers_per_stage=layers, encoder_layers_per_stage=encoder_layers)
    return Run(replace(scenario, job=effective_job(scenario)), strategy)


def _has_module(model: Model, name: str) -> bool:
    if name == "mla_up_proj":
        return model.mla is not None
    part = {"mlp": "mlp", "moe": "moe", "moe_act": "moe", "shared_experts": "moe"}.get(name)
    return part is None or part in parts_of(model)


def choices(run: Run) -> dict[str, Any]:
    """A run's job and strategy by dotted keys, in a form that is equal for runs that do the same."""
    strategy = run.strategy
    values = strategy.model_dump() | {
        "schedule": run.schedule,
        "sequence_parallel": run.sequence_parallel,
        "recompute_layers": run.recomputed,
        "recompute_modules": tuple(name for name in strategy.recompute_modules if _has_module(run.model, name)),
    }
    data_ranks = strategy.dp * strategy.cp
    idle = {
        "etp": run.model.moe is None,
        "cp_mode": strategy.cp == 1,
        "overlap_tp": strategy.tp == 1,
        "recompute_modules": run.recomputes_all,
        "zero_group": strategy.zero == 0 or strategy.zero_group == data_ranks,
        "encoder_layers_per_stage": not any((strategy.encoder_layers_per_stage or ())[1:]),
    }
    for key in (key for key, has_no_effect in idle.items() if has_no_effect):
        values[key] = Strategy.model_fields[key].default
    keyed = {f"strategy.{key}": value for key, value in values.items()}
    keyed |= {f"job.{key}": value for key, value in run.job.model_dump().items()}
    if strategy.zero < 2:
        keyed |= {"job.fsdp_double_buffer": False, "job.meta_device_init": True}
    return keyed | {"cluster.gpus": run.scenario.cluster.gpus}


def differences(own: Run, wanted: Run) -> dict[str, tuple[Any, Any]]:
    """Each key in which two runs differ, with both its values."""
    ours = choices(own)
    return {key: (ours[key], value) for key, value in choices(wanted).items() if ours[key] != value}
