"""Megatron-Bridge's YAML: overrides for a Python recipe, a saved run config, or a benchmark's matrix of strategies."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from planner import catalog
from planner.frameworks.megatron.read_arguments import FrontEnd, from_settings
from planner.frameworks.megatron.read_flags import has_expandable_segments
from planner.inputs.interpolation import resolved
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import SLOWER, Settings
from simulator.errors import InputError

# The sections whose keys are Megatron's own. Of two that have the same key, the later one decides.
_MEGATRONS_SECTIONS = ("optimizer", "model", "train", "ddp", "dist", "mixed_precision", "comm_overlap")
_ONLY_IN_ITS_TRAIN_SECTION = {"micro_batch_size", "global_batch_size", "train_iters", "train_samples", "eval_iters"}
_SECTIONS = {
    *_MEGATRONS_SECTIONS,
    "dataset",
    "checkpoint",
    "logger",
    "scheduler",
    "rng",
    "tokenizer",
    "peft",
    "env_vars",
}
_NAMES = {
    "seq_length": "seq_length dataset.seq_length dataset.sequence_length",
    "create_attention_mask_in_dataloader": "dataset.create_attention_mask",
    "use_rope_scaling": "rope_scaling",
    "lora_r": "peft.dim",
    "lora_dropout": "peft.dropout",
}
_MATRIX_NAMES = {
    "nproc_per_node": "num_gpus_per_node",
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
MATRIX_VARIANTS = {"tensorwise": "fp8_cs", "delayed": "fp8_ds", "blockwise": "fp8_ss", "mxfp8": "fp8_mx"}
# A word in the name of a mixed-precision recipe, such as bf16_with_mxfp8_mixed, and the fp8 recipe that it means.
_FP8_RECIPE_WORDS = {"mxfp8": "mxfp8", "subchannel": "blockwise", "delayed": "delayed", "fp8": "tensorwise"}
# What its recipes switch on, where Megatron's own default is off.
RECIPE_HABITS = (
    "use_distributed_optimizer",
    "overlap_grad_reduce",
    "overlap_param_gather",
    "cross_entropy_loss_fusion",
    "sequence_parallel",
)
# The names of the mixed-precision recipes that set first_last_layers_bf16.
_KEEPS_ENDS_IN_BF16 = re.compile(r"fp8_current_scaling|nemotron_3_\w+_nvfp4")
_DEFAULTS = {"fp8_recipe": "tensorwise", "lora_r": 32}
_MASK_NOTE = (
    "the data loader builds a dense attention mask unless dataset.create_attention_mask is false. "
    "The figures also count a copy to the GPU, which Bridge skips"
)


class _MatrixKey(NamedTuple):
    device: str
    gpus: int


def read(source: Source) -> Reading | None:
    if not _is_bridge(source):
        return None
    file = Settings(_with_objects_as_names(resolved(source.data)))
    if not file.has("perf_matrix"):
        return _read(file, None)
    runs = _runs(file.section("perf_matrix"))
    if not runs:
        raise InputError("perf_matrix holds no runs")

    def chosen(given: Mapping[str, Any]) -> Reading:
        reading = _choose(file, runs, Settings(given))
        return reading.refine(given) if reading.refine else reading

    return Reading({}, refine=chosen)


def _is_bridge(source: Source) -> bool:
    keys = source.keys_at()
    if keys & {"ConfigContainer", "perf_matrix"}:
        return True
    if not source.keys_at("model") or keys & {"trainer", "strategy", "job", "cluster"}:
        return False
    if source.keys_at("train") & _ONLY_IN_ITS_TRAIN_SECTION:
        return True
    has_degrees = any(str(key).endswith("_parallel_size") for key in source.keys_at("model"))
    is_nemo = source.keys_at("model") & {"micro_batch_size", "mcore_gpt"}
    return has_degrees and not is_nemo and 2 * len(keys & _SECTIONS) >= len(keys)


def _with_objects_as_names(value: Any) -> Any:
    """An object such as a dtype, which is written as a `_target_` that is not called, becomes its name."""
    if not isinstance(value, Mapping):
        return value
    if value.get("_call_") is False:
        return value.get("_target_")
    if str(value.get("_target_")).endswith("AttnBackend"):  # an enum's member
        return value.get("_name_", "auto")
    return {key: _with_objects_as_names(item) for key, item in value.items()}


def _read(file: Settings, run: Settings | None) -> Reading:
    """`run` is the matrix's entry, under Megatron's names."""
    prefix = "ConfigContainer." if file.has("ConfigContainer") else ""
    precision = file.peek(f"{prefix}mixed_precision")
    precision_name = precision if isinstance(precision, str) else ""
    sections = [prefix + name for name in _MEGATRONS_SECTIONS if not (name == "mixed_precision" and precision_name)]
    args = file.flattened("", *([prefix.rstrip(".")] if prefix else []), *sections).renamed(_NAMES)
    args.accept("env_vars")
    # Only the chosen run of a matrix counts.
    args = args.with_values({"perf_matrix": None, "mixed_precision": None} | _named_precision(precision_name))
    if run is not None:
        args = args.overlaid(run)
    # A few sizes only override a recipe's model. A saved config also says what its layers are made of.
    is_whole = all(map(args.has, ("hidden_size", "num_attention_heads", "normalization")))
    args = args.with_defaults(dict.fromkeys(RECIPE_HABITS, True) | _DEFAULTS | {"amends_a_recipe": not is_whole})
    args = args.with_defaults({"create_attention_mask_in_dataloader": _has_pretraining_data(args)})

    def finish(reading: Reading, read_args: Settings) -> None:
        _finish(reading, read_args)
        _note_ends_in_bf16(reading, read_args, precision_name)

    return from_settings(args.with_rules(_rules(args)), FrontEnd("megatron-bridge", finish))


def _has_pretraining_data(args: Settings) -> bool:
    """GPTDatasetConfig builds a dense attention mask by default. Fine-tuning's datasets do not."""
    if args.has("dataset._target_"):
        return str(args.peek("dataset._target_")).endswith("GPTDatasetConfig")
    return not args.has("peft")


def _named_precision(name: str) -> dict[str, Any]:
    if not name:
        return {}
    values: dict[str, Any] = {"fp16": name.startswith("fp16")}
    recipe = next((recipe for word, recipe in _FP8_RECIPE_WORDS.items() if word in name), None)
    if recipe:
        values |= {"fp8": "hybrid", "fp8_recipe": recipe, "fp8_param_gather": recipe != "blockwise"}
    if "nvfp4" in name:
        values["fp4"] = "e2m1"
    return values


def _rules(args: Settings) -> dict[str, Callable[[], Any]]:
    """Megatron's flags, from the fields of its config that stand for them."""

    def reduces_in_fp32() -> bool:
        return args.on("grad_reduce_in_fp32", default=True)

    def lora_targets() -> Any:
        return (args.raw("peft.target_modules") or "all-linear") if args.has("peft") else None

    return {
        "bf16": lambda: not args.on("fp16", "fp32"),
        "group_query_attention": lambda: args.has("num_query_groups"),
        "untie_embeddings_and_output_weights": lambda: not args.on("share_embeddings_and_output_weights", default=True),
        "accumulate_allreduce_grads_in_fp32": reduces_in_fp32,
        "grad_reduce_in_bf16": lambda: not reduces_in_fp32(),
        "lora_target_modules": lora_targets,
        "expandable_segments": lambda: has_expandable_segments(args.section("env_vars").values),
    }


def _finish(reading: Reading, args: Settings) -> None:
    if "model" not in reading.values and args.has("hf_model_id"):
        fill_named_model(reading, args.peek("hf_model_id"))
    elif "model" not in reading.values:
        reading.unknown["model"] = "its shape is in the Python recipe"
    note_what_a_recipe_decides(reading, args, "the recipe", RECIPE_HABITS)
    reading.notes += args.notes([(_keeps_mask_on_host, _MASK_NOTE)])


def _keeps_mask_on_host(args: Settings) -> bool:
    skips_copy = args.on("dataset.skip_getting_attention_mask_from_dataset", default=True)
    return skips_copy and args.on("create_attention_mask_in_dataloader")


def _note_ends_in_bf16(reading: Reading, args: Settings, precision_name: str) -> None:
    """For a file that does not state it. One that does is told with the other settings that are not modelled."""
    if reading.values.get("job", {}).get("precision") not in ("fp8", "nvfp4") or args.has("first_last_layers_bf16"):
        return
    if _KEEPS_ENDS_IN_BF16.search(precision_name):
        reading.notes.append(f"not modelled: first_last_layers_bf16, which {precision_name[:80]} sets ({SLOWER})")
    elif not precision_name:
        reading.notes.append(f"not modelled: first_last_layers_bf16, if the recipe sets it ({SLOWER})")


def note_what_a_recipe_decides(reading: Reading, args: Settings, recipe: str, habits: Iterable[str]) -> None:
    """For a file that only overrides a recipe, which is not at hand."""
    if assumed := [name for name in habits if not args.states(name)]:
        reading.notes.append(f"{recipe} may set more than this file does; taken as on: {', '.join(assumed)}")
    if not args.has("global_batch_size"):
        reading.micro_batches = None
        reading.unknown["job.global_batch"] = f"it is left to {recipe}"


def _runs(matrix: Settings) -> dict[_MatrixKey, Settings]:
    runs = {}
    for device in matrix.values:
        for size in matrix.section(str(device)).values:
            if count := re.fullmatch(r"num_gpus_(\d{1,7})", str(size)):
                runs[_MatrixKey(str(device).lower(), int(count[1]))] = matrix.section(f"{device}.{size}")
    return runs


def _choose(file: Settings, runs: dict[_MatrixKey, Settings], given: Settings) -> Reading:
    """The run for the device in use, and where there are several, for the GPU count."""
    family = _device_family(given)
    fitting = [key for key in runs if family in ("", key.device)]
    fitting = [key for key in fitting if key.gpus == given.count("cluster.gpus")] or fitting
    if len(fitting) != 1:
        held = ", ".join(f"{key.device} x {key.gpus}" for key in runs)
        why = f"the file holds runs for {held}, and --device and --gpus choose one"
        unknown = dict.fromkeys(("strategy.tp", "job.seq_len", "job.global_batch"), why)
        return Reading({}, [], {"model": "its shape is in the Python recipe", **unknown})
    variant = "bf16"
    if given.word("job.precision") == "fp8":
        variant = MATRIX_VARIANTS.get(given.word("job.fp8_recipe", default="tensorwise"), "common")
    run = runs[fitting[0]].flattened("common", variant).renamed(_MATRIX_NAMES)
    supplied: dict[str, Any] = {"world_size": fitting[0].gpus}
    if run.uses("recompute_num_layers"):
        supplied |= {"recompute_granularity": "full", "recompute_method": "block"}
    return _read(file, run.with_values(supplied))


def _device_family(given: Settings) -> str:
    """Such as h100; empty if no device is named."""
    if not given.has("cluster.device"):
        return ""
    device = catalog.cluster_device(given.raw("cluster.device"))
    name = device if isinstance(device, str) else device.like or device.name
    return name.partition("-")[0]
