"""Megatron's arguments, with those that its forks add. Every front end that wraps Megatron ends here.

Names are those of the flags or of Megatron's namespace, with underscores. Absent ones take Megatron's defaults.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

from planner.frameworks.megatron import read_caveats
from planner.frameworks.megatron.read_job import fill_job
from planner.frameworks.megatron.read_model import fill_model, has_shape, model_changes
from planner.frameworks.megatron.read_pipeline import fill_pipeline
from planner.frameworks.megatron.read_strategy import fill_strategy, gpus
from planner.inputs.accounting import account
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings, as_flag
from simulator.spec.framework import release_of

# Flags that switch off a setting of another name.
_NEGATIONS = {
    "disable_bias_linear": "add_bias_linear",
    "no_position_embedding": "add_position_embedding",
    "no_bias_swiglu_fusion": "bias_swiglu_fusion",
    "no_bias_gelu_fusion": "bias_gelu_fusion",
    "no_create_attention_mask_in_dataloader": "create_attention_mask_in_dataloader",
    "no_moe_grouped_gemm": "moe_grouped_gemm",
    "disable_moe_grouped_gemm": "moe_grouped_gemm",
    "no_yarn_correction_range_round_to_int": "yarn_correction_range_round_to_int",
}
# Arguments whose values another input can supply, and the plan's keys for them.
_SUPPLIED = {
    "num_layers": "model.layers",
    "world_size": "cluster.gpus",
    "tensor_model_parallel_size": "strategy.tp",
    "pipeline_model_parallel_size": "strategy.pp",
    "context_parallel_size": "strategy.cp",
    "expert_model_parallel_size": "strategy.ep",
}
_ONLY_IN_MINDSPEED = (
    "use_fused_rmsnorm use_fused_swiglu use_fused_rotary_pos_emb context_parallel_algo noop_layers num_layer_list "
    "reuse_fp32_param use_ascend_mc2 use_ascend_coc use_mc2 swap_optimizer swap_attention schedules_method "
    "recompute_activation_function recompute_norm enable_recompute_layers_per_pp_rank moe_tp_extend_ep "
    "pipeline_num_transformer_layers moe_permutation_async_comm moe_alltoall_overlap_comm moe_fb_overlap "
    "first_k_dense_replace npu_deterministic on_ascend"
)
_ONLY_IN_MEGATRON_DEEPSPEED = ("deepspeed", "deepspeed_config", "zero_stage", "no_pipeline_parallel")
_ONLY_IN_SLIME = ("actor_num_nodes", "actor_num_gpus_per_node", "rollout_batch_size", "rollout_num_gpus_per_engine")

_MEGATRON_DEFAULTS = {"transformer_impl": "transformer_engine", "create_attention_mask_in_dataloader": True}
_EXPERT_DEFAULTS = {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
_EXPERT_DEFAULTS_BEFORE_0_21 = {"moe_grouped_gemm": False, "moe_token_dispatcher_type": "allgather"}
_MINDSPEED_DEFAULTS = _EXPERT_DEFAULTS_BEFORE_0_21 | {
    "transformer_impl": "local",
    "context_parallel_algo": "megatron_cp_algo",
    "create_attention_mask_in_dataloader": False,
}
_MEGATRON_DEEPSPEED_DEFAULTS = {"transformer_impl": "local", "moe_router_topk": 1}


@dataclass(frozen=True)
class FrontEnd:
    """What stands between the user's file and Megatron."""

    inventory: str | None = None  # in configs/settings; None: that of Megatron, or of the fork that the arguments show
    finish: Callable[[Reading, Settings], None] | None = None  # amends the reading, given the arguments


def from_arguments(arguments: Mapping[str, Any], spell: Callable[[str], str] = as_flag) -> Reading:
    """Values may be text. `spell` writes a name as the user's file does.

    Beside Megatron's own names, `world_size` and `nproc_per_node` give the cluster, `program` is what a command
    starts, and `on_ascend` and `expandable_segments` tell what a script's environment shows.
    """
    if "swift" in str(arguments.get("program")) or str(arguments.get("program")).startswith("megatron "):
        return _wrapper("read_swift")(arguments)
    if any(name in arguments for name in _ONLY_IN_SLIME):
        return _wrapper("read_slime")(arguments)
    return from_settings(Settings(arguments, spell), FrontEnd())


def _wrapper(module: str) -> Callable[[Mapping[str, Any]], Reading]:
    """Imported late, as it builds on this module."""
    read: Callable[[Mapping[str, Any]], Reading] = resolve_name(f"planner.frameworks.wrappers.{module}:read")
    return read


def from_settings(args: Settings, front_end: FrontEnd) -> Reading:
    """The front end's own defaults are among `args`, and win over Megatron's."""
    args = _with_negations(args)

    def read(given: Mapping[str, Any]) -> Reading:
        return _read(args, Settings(given), front_end)

    return replace(read({}), refine=read)


def _with_negations(args: Settings) -> Settings:
    switched: dict[str, Any] = {}
    for flag, name in _NEGATIONS.items():
        try:
            if args.on(flag):
                switched[name] = False
        except Unknown:
            switched[name] = args.peek(flag)
    return args.with_values(switched)


def _with_supplied(args: Settings, given: Settings) -> Settings:
    """Fill the gaps that other inputs have filled, since the split and the experts' degrees follow from them."""
    supplied = {}
    for name, key in _SUPPLIED.items():
        if isinstance(args.peek(name), Unknown) and given.has(key):
            supplied[name] = given.raw(key)
    if not has_shape(args) and given.has("model"):
        supplied["model_has_experts"] = given.has("model.moe")
    if given.has("job.precision"):
        supplied["priced_precision"] = given.word("job.precision")
    supplied["documents_are_priced"] = given.has("job.document_tokens")
    lacking = {name: given.raw(_SUPPLIED[name]) for name in ("num_layers", "world_size")}
    return args.with_values(supplied).with_defaults(lacking)


def _with_defaults(args: Settings, fork: str, version: str) -> Settings:
    if fork == "mindspeed":
        args = args.with_defaults(_MINDSPEED_DEFAULTS)
    elif args.uses("deepspeed"):
        args = args.with_defaults(_MEGATRON_DEEPSPEED_DEFAULTS)
    elif () < release_of(version) < (0, 21):
        args = args.with_defaults(_EXPERT_DEFAULTS_BEFORE_0_21)
    return args.with_defaults(_MEGATRON_DEFAULTS | _EXPERT_DEFAULTS)


def _fork(args: Settings) -> str:
    """The name of the inventory that has these arguments."""
    if args.states(*_ONLY_IN_MINDSPEED.split()):
        return "mindspeed"
    if args.states(*_ONLY_IN_MEGATRON_DEEPSPEED):
        return "megatron-deepspeed"
    return "megatron"


def _read(args: Settings, given: Settings, front_end: FrontEnd) -> Reading:
    fork = _fork(args)
    is_mindspeed = fork == "mindspeed"
    args = _with_defaults(_with_supplied(args, given), fork, given.word("framework_version"))
    reading = Reading({"framework": "mindspeed" if is_mindspeed else "megatron"})
    if has_shape(args):
        fill_model(reading, args)
    else:
        model_changes(reading, args)
    fill_job(reading, args, is_mindspeed=is_mindspeed)
    fill_pipeline(reading, args)
    fill_strategy(reading, args, is_mindspeed=is_mindspeed)
    reading.fill("cluster", gpus=lambda: gpus(args))
    with suppress(Unknown):  # the device has a usual node
        if per_node := args.count("nproc_per_node"):
            reading.values.setdefault("cluster", {})["gpus_per_node"] = per_node
    read_caveats.add_caveats(reading, args)
    if front_end.finish:
        front_end.finish(reading, args)
    account(reading, args, front_end.inventory or fork)
    if args.spell is as_flag and front_end.inventory is None:  # other front ends make their own checks
        read_caveats.add_mistakes(reading, args, is_mindspeed=is_mindspeed)
    return reading
