"""Megatron-Bridge's YAML: overrides for a Python recipe, a saved run config, or a benchmark's matrix of strategies."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner import catalog
from planner.frameworks.megatron.read_arguments import from_arguments
from planner.inputs.interpolation import resolved
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings
from simulator.errors import InputError

_SECTIONS = ("train", "optimizer", "ddp", "dist", "mixed_precision", "comm_overlap")
_MATRIX_NAMES = {
    "nproc_per_node": "num_gpus_per_node",
    "seq_length": "seq_length",
    "micro_batch_size": "mbs",
    "global_batch_size": "gbs",
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    "virtual_pipeline_model_parallel_size": "vp",
    "expert_model_parallel_size": "ep",
    "expert_tensor_parallel_size": "etp",
    "enable_cuda_graph": "cuda_graphs",
    "cpu_offloading_num_layers": "activation_offload_layers cpu_offloading_num_layers",
}
_MATRIX_PRECISIONS = {"tensorwise": ("fp8_cs", "fp8_ds"), "blockwise": ("fp8_ss",), "mxfp8": ("fp8_mx",)}
# What its recipes set, where Megatron's own default differs.
_USUAL = {
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "cross_entropy_loss_fusion": True,
    "sequence_parallel": True,
}


def read(source: Source) -> Reading | None:
    keys = source.keys_at()
    if keys & {"layers", "strategy", "job", "cluster"}:
        return None
    degrees = any(str(key).endswith("_parallel_size") for key in source.keys_at("model"))
    if not (
        keys & {"ConfigContainer", "perf_matrix"}
        or ("train" in keys and "model" in keys)
        or (degrees and not source.keys_at("model") & {"micro_batch_size", "mcore_gpt"} and "trainer" not in keys)
    ):
        return None
    file = Settings(_plain(resolved(source.data)))
    config = file.section("ConfigContainer") if "ConfigContainer" in keys else file
    if not file.has("perf_matrix"):
        return _read(config, {})
    runs = _runs(file.section("perf_matrix"))
    if not runs:
        raise InputError("perf_matrix holds no runs")

    def chosen(given: Mapping[str, Any]) -> Reading:
        reading = _choose(config, runs, Settings(given))
        return reading.refine(given) if reading.refine else reading

    return Reading({}, refine=chosen)


def _plain(value: Any) -> Any:
    """An object such as a dtype, which is written as a `_target_` that is not called, becomes its name."""
    if not isinstance(value, Mapping):
        return value
    return value.get("_target_") if value.get("_call_") is False else {key: _plain(item) for key, item in value.items()}


def _read(config: Settings, run: Mapping[str, Any]) -> Reading:
    named = config.values.get("mixed_precision")  # it may be a recipe's name, such as bf16_with_mxfp8_mixed
    recipe = named if isinstance(named, str) else ""
    values = {
        "seq_length": config.section("dataset").renamed({"seq_length": "sequence_length"}).values.get("seq_length")
    }
    for name in ("model", *_SECTIONS):
        section = {} if name == "mixed_precision" and recipe else config.section(name).values
        values |= {key: value for key, value in section.items() if value is not None}
    args = Settings(values | dict(run))
    if "fp8" in recipe:
        kind = "mxfp8" if "mxfp8" in recipe else "blockwise" if "subchannel" in recipe else "tensorwise"
        args = args.with_values({"fp8": "hybrid", "fp8_recipe": kind})
    assumed = [name for name in _USUAL if not args.has(name)]
    args = args.with_defaults(_USUAL | {"fp16": recipe.startswith("fp16")}).with_rules(
        {
            "bf16": lambda: not (args.on("fp16") or recipe.startswith("fp16")),
            "group_query_attention": lambda: args.has("num_query_groups"),
            "untie_embeddings_and_output_weights": lambda: (
                not args.on("share_embeddings_and_output_weights", default=True)
            ),
            "accumulate_allreduce_grads_in_fp32": lambda: args.on("grad_reduce_in_fp32", default=True),
            "grad_reduce_in_bf16": lambda: not args.on("grad_reduce_in_fp32", default=True),
            "lora_target_modules": lambda: config.has("peft.dim") or None,
            "lora_r": lambda: config.count("peft.dim"),
        }
    )
    if not args.has("num_layers", "hybrid_layer_pattern") or not args.has("hidden_size"):  # a few sizes are no shape
        args = args.with_values({"hidden_size": None, "num_attention_heads": None})
    reading = from_arguments({**args.defaults, **{k: v for k, v in args.values.items() if v is not None}}, str)
    notes = [f"the recipe may set more than this file does; taken as on: {', '.join(assumed)}"] * bool(assumed)

    def finished(own: Reading) -> Reading:
        own.notes += notes
        if not args.has("global_batch_size"):
            own.micro_batches, own.unknown["job.global_batch"] = None, "the recipe sets it"
        if "model" not in own.values:
            own.unknown["model"] = "its shape is in the Python recipe"
        return own

    refine = reading.refine
    return replace(finished(reading), refine=refine and (lambda given: finished(refine(given))))


def _runs(matrix: Settings) -> dict[tuple[str, int], Settings]:
    runs = {}
    for gpu in matrix.values:
        for size in matrix.section(str(gpu)).values:
            if count := re.fullmatch(r"num_gpus_(\d{1,7})", str(size)):
                runs[str(gpu).lower(), int(count[1])] = matrix.section(f"{gpu}.{size}")
    return runs


def _choose(config: Settings, runs: dict[tuple[str, int], Settings], given: Settings) -> Reading:
    """The run for the device in use, and where there are several, for the GPU count."""
    named = catalog.cluster_device(given.raw("cluster.device")) if given.has("cluster.device") else ""
    device, gpus = named if isinstance(named, str) else named.like or named.name, given.count("cluster.gpus")
    fitting = [key for key in runs if not device or key[0] == device.partition("-")[0]]
    fitting = [key for key in fitting if key[1] == gpus] or fitting
    if len(fitting) != 1:
        held = ", ".join(f"{gpu} x {count}" for gpu, count in runs)
        why = f"the file holds runs for {held}, and --device and --gpus choose one"
        return Reading(
            {},
            [],
            {
                "model": "its shape is in the Python recipe",
                "strategy.tp": why,
                "job.seq_len": why,
                "job.global_batch": why,
            },
        )
    run, fp8 = runs[fitting[0]], given.word("job.precision") == "fp8"
    recipe = given.word("job.fp8_recipe", default="tensorwise")
    variant = next(
        (name for name in (_MATRIX_PRECISIONS.get(recipe, ()) if fp8 else ["bf16"]) if run.has(name)), "common"
    )
    own = run.section("common").with_values(run.section(variant).values).renamed(_MATRIX_NAMES)
    values = {**own.values, "world_size": fitting[0][1]}
    if own.uses("recompute_num_layers"):
        values |= {"recompute_granularity": "full", "recompute_method": "block"}
    return _read(config, values)
