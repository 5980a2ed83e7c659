"""A TOML job config for torchtitan 0.2.2, the last release that reads one."""

import json
from collections.abc import Iterator
from typing import Any

from planner.frameworks.torchtitan import write_choices as choices
from planner.frameworks.torchtitan.flavors import Flavor
from planner.frameworks.writing.target import Export, Run, Target
from planner.frameworks.writing.text import heading, routing_notes
from simulator.scenario import Scenario
from simulator.spec import Model

VERSION = "torchtitan 0.2.2"
UNQUANTIZED = ["output", "router.gate"]


def _flavor(model: Model) -> Flavor | None:
    flavor = choices.flavor_of(model)
    return flavor if flavor and flavor.has_toml else None


def _config(run: Run) -> dict[str, Any]:
    s, job, flavor = run.strategy, run.job, _flavor(run.model)
    model: dict[str, Any] = {"name": "your_model", "flavor": "your_flavor"}
    if flavor:
        model = {"name": flavor.family, "flavor": flavor.name, "hf_assets_path": f"./assets/hf/{flavor.assets}"}
    parallelism = choices.degrees(run) | {"enable_async_tensor_parallel": s.overlap_tp and s.tp > 1}
    if s.pp > 1:
        parallelism["pipeline_parallel_microbatch_size"] = s.micro_batch
        parallelism["pipeline_parallel_expert_parallel_overlap"] = False
        parallelism["module_fqns_per_model_part"] = choices.stage_modules(run, "output")
    if s.cp > 1:
        parallelism["context_parallel_rotate_method"] = "allgather"
    if run.model.moe:
        parallelism["expert_tensor_parallel_degree"] = 1
        parallelism["expert_parallel_comm_backend"] = "deepep" if job.moe_dispatcher == "deepep" else "standard"
    mode = "full" if run.recomputes_all else "selective" if s.recompute_modules else "none"
    compiled = ["model"] * job.compile + ["loss"] * job.fused_cross_entropy
    config = {
        "model": model,
        "training": {
            # A pipeline cuts the local batch into micro-batches. Without one, gradients accumulate over local batches.
            "local_batch_size": s.micro_batch * (run.micro_batches if s.pp > 1 else 1),
            "global_batch_size": job.global_batch,
            "seq_len": job.seq_len,
            "dataset": "c4",
            "enable_cpu_offload": job.optimizer_offload,
        },
        "parallelism": parallelism,
        "activation_checkpoint": {"mode": mode, "selective_ac_option": "op"},
        "compile": {"enable": bool(compiled), "components": compiled},
    }
    if job.precision == "fp8":
        kind = "mx" if job.fp8_recipe == "mxfp8" else "float8"
        linear: dict[str, Any] = {"filter_fqns": UNQUANTIZED}
        if kind == "float8":
            linear |= {"enable_fsdp_float8_all_gather": True, "precompute_float8_dynamic_scale_for_fsdp": True}
        config["quantize"] = {"linear": {kind: linear}}
        if run.model.moe:
            config["quantize"]["grouped_mm"] = {kind: {"fqns": ["experts"]}}
        model["converters"] = [f"quantize.{layer}.{kind}" for layer in config["quantize"]]
    return config


def _tables(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """JSON's spelling of these strings, numbers, booleans and lists is also TOML's."""
    for name, table in config.items():
        if any(isinstance(value, dict) for value in table.values()):
            yield from _tables(table, f"{prefix}{name}.")
            continue
        yield f"\n[{prefix}{name}]\n"
        for key, value in table.items():
            nested = isinstance(value, list) and any(isinstance(item, list) for item in value)
            rows = "".join(f"  {json.dumps(row)},\n" for row in value) if nested else ""
            yield f"{key} = [\n{rows}]\n" if nested else f"{key} = {json.dumps(value)}\n"


def _write(run: Run) -> Export:
    config = _config(run)
    notes = [choices.flavor_note(run, _flavor(run.model), "put its names under [model]"), *routing_notes(run)]
    if run.job.optimizer_offload:
        notes.append(choices.OFFLOAD_NOTE)
    usage = f"Run on {run.strategy.gpus} ranks: torchrun ... -m torchtitan.train --job.config_file THIS_FILE"
    return Export(heading(run, VERSION, usage, notes) + "".join(_tables(config)), config, tuple(notes))


def _limits(scenario: Scenario) -> Iterator[str]:
    model, job = scenario.model, scenario.job
    yield from choices.limits(scenario)
    if job.precision == "fp8" and job.fp8_recipe == "blockwise":
        yield "job.fp8_recipe: it has tensorwise and mxfp8"
    if model.moe and job.moe_dispatcher == "hybridep":
        yield "job.moe_dispatcher: 0.2.2 has no hybridep"
    if model.mtp_layers:
        yield "model.mtp_layers: 0.2.2 has no MTP"


def _objections(run: Run) -> Iterator[str]:
    s, flavor = run.strategy, _flavor(run.model)
    if s.tp > 1 and not s.sequence_parallel:
        yield "in 0.2.2 TP always has sequence parallelism"
    if s.tp > 1 and s.overlap_tp and not run.job.compile:
        yield "in 0.2.2 overlap_tp needs --compile"
    if s.cp > 1 and s.cp_mode == "a2a":
        yield "0.2.2 has no cp_mode a2a"
    if flavor and s.pp > 1 and flavor.family in ("qwen3", "gpt_oss"):
        yield f"0.2.2 has no pipeline for {flavor.family}"
    if flavor and s.cp > 1 and flavor.family in ("deepseek_v3", "gpt_oss"):
        yield f"0.2.2 has no CP for {flavor.family} {flavor.name}"


TARGET = Target("torchtitan", _write, job_keys=choices.JOB_KEYS, limits=_limits, objections=_objections)
