"""A TOML job config for torchtitan 0.2.2, the last release that reads one."""

import json
from collections.abc import Iterator
from typing import Any

from planner.frameworks.torchtitan import write_choices as choices
from planner.frameworks.torchtitan import write_numerics as numerics
from planner.frameworks.torchtitan.flavors import Flavor
from planner.frameworks.writing.environment import allocator
from planner.frameworks.writing.target import Export, Run, Start, Target
from planner.frameworks.writing.text import content_name, heading, shell_exports, shell_file
from simulator.scenario import Scenario
from simulator.spec import Model

VERSION = "torchtitan 0.2.2"
UNQUANTIZED = ["output", "router.gate"]


def _flavor(model: Model) -> Flavor | None:
    flavor = choices.flavor_of(model)
    return flavor if flavor and flavor.has_toml else None


def _config(run: Run) -> dict[str, Any]:
    s = run.strategy
    job = run.job
    flavor = _flavor(run.model)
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
    mode = "selective" if s.recompute_modules else "none"
    if run.recomputes_all:
        mode = "full"
    compiled = [name for name, wanted in (("model", job.compile), ("loss", job.fused_cross_entropy)) if wanted]
    config = {
        "model": model,
        "training": {
            # A pipeline cuts the local batch into micro-batches. Without one, gradients accumulate over local batches.
            "local_batch_size": s.micro_batch * (run.micro_batches if s.pp > 1 else 1),
            "global_batch_size": job.global_batch,
            "seq_len": job.seq_len,
            "dataset": "c4",
            "enable_cpu_offload": job.optimizer_offload,
            **choices.dtypes(run),
        },
        "parallelism": parallelism,
        "activation_checkpoint": {"mode": mode, "selective_ac_option": "op"},
        "compile": {"enable": bool(compiled), "components": compiled},
    }
    if not job.fused_optimizer:
        config["optimizer"] = {"implementation": "foreach"}
    if job.precision == "fp8":
        kind = "mx" if job.fp8_recipe == "mxfp8" else "float8"
        linear: dict[str, Any] = {"filter_fqns": UNQUANTIZED}
        if kind == "float8" and job.fp8_param_gather:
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
    flavor = _flavor(run.model)
    notes = [choices.flavor_note(run, flavor, "put its names under [model]"), *choices.notes(run)]
    if run.job.grad_dtype == "bf16":
        notes.append("0.2.2 keeps only the gradients' shards in bf16, and reduces them in fp32, as the figures assume")
    if flavor:
        notes += numerics.toml_notes(run.model, flavor)
    usage = f"Run on {run.strategy.gpus} ranks: {choices.command(run, '--job.config_file THIS_FILE')}"
    return Export(heading(run, VERSION, usage, notes) + "".join(_tables(config)), config, tuple(notes))


def _start(run: Run) -> Start:
    written = _write(run)
    name = f"{content_name('job', written.text)}.toml"
    setup = shell_exports(allocator(run)) + shell_file(name, written.text)
    program = f'-m torchtitan.train --job.config_file {name} "$@"'
    return Start("further options of torchtitan.train", setup, program, written.warnings)


def _limits(scenario: Scenario) -> Iterator[str]:
    yield from choices.limits(scenario)
    if scenario.job.optimizer_dtype == "bf16" and scenario.job.master_weights != "none":
        yield "job.optimizer_dtype: in 0.2.2 Adam's moments take the type of the weights"


TARGET = Target(
    "torchtitan",
    _write,
    job_keys=choices.JOB_KEYS | {"fp8_param_gather"},
    job_values=choices.JOB_VALUES | {"precision": ("bf16", "fp32", "fp8"), "fp8_recipe": ("tensorwise", "mxfp8")},
    version=VERSION,
    reasons=choices.REASONS,
    limits=_limits,
    start=_start,
)
