"""Megatron's arguments, with those that MindSpeed and Megatron-DeepSpeed add. Absent ones take Megatron's defaults."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from planner.frameworks.megatron.read_mistakes import slips
from planner.frameworks.megatron.read_model import experts, fill_model, has_shape
from planner.frameworks.megatron.read_pipeline import fill_pipeline, ranks
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import DIFFERS, FASTER, LESS_MEMORY, MORE_MEMORY, SLOWER, Cases, Settings, as_flag, whole

# Flags that switch off a setting of another name.
_NEGATIONS = {
    "disable_bias_linear": "add_bias_linear",
    "no_position_embedding": "add_position_embedding",
}
_SUPPLIED = {
    "num_layers": "model.layers",
    "world_size": "cluster.gpus",
    "tensor_model_parallel_size": "strategy.tp",
    "pipeline_model_parallel_size": "strategy.pp",
    "context_parallel_size": "strategy.cp",
    "expert_model_parallel_size": "strategy.ep",
}
# Only MindSpeed has these.
_MINDSPEED = (
    "use_fused_rmsnorm use_fused_swiglu use_fused_rotary_pos_emb context_parallel_algo noop_layers num_layer_list "
    "reuse_fp32_param use_ascend_mc2 use_ascend_coc use_mc2 swap_optimizer swap_attention schedules_method "
    "recompute_activation_function recompute_norm enable_recompute_layers_per_pp_rank moe_tp_extend_ep "
    "pipeline_num_transformer_layers moe_permutation_async_comm moe_alltoall_overlap_comm moe_fb_overlap "
    "first_k_dense_replace npu_deterministic on_ascend"
)
_FLASH = ("use_flash_attn", "use_flash_attn_v2", "use_flash_attn_triton")
_DTYPES = {"fp32": "fp32", "float32": "fp32"} | dict.fromkeys(
    ["bf16", "bfloat16", "fp16", "float16", "fp8", "uint8"], "bf16"
)
_UNMODELLED = {
    "distribute_saved_activations fine_grained_activation_offloading reuse_fp32_param swap_attention "
    "smart_swap moe_zero_memory mla_zero_memory recompute_mla_up_proj "
    "virtual_optimizer cpu_checkpointing checkpoint_in_cpu partition_activations fp16_lm_cross_entropy": LESS_MEMORY,
    "fp32_residual_connection": MORE_MEMORY,
    "use_ascend_mc2 use_mc2 use_ascend_coc moe_fb_overlap moe_alltoall_overlap_comm moe_allgather_overlap_comm "
    "moe_shared_expert_overlap fp4 fp4_format reset_attention_mask": FASTER,
    "deterministic_mode npu_deterministic first_last_layers_bf16 use_tp_pp_dp_mapping": SLOWER,
    "defer_embedding_wgrad_compute delay_wgrad_compute num_microbatches_with_partial_activation_checkpoints tp_2d "
    "activations_checkpoint_layers_per_pipeline recompute_in_bubble recompute_in_advance use_nanopipe "
    "automated_pipeline standalone_embedding_stage moe_latent_size mtp_use_repeated_layer enable_mhc_connections "
    "heterogeneous_layers_config_path decoder_num_layers dynamic_context_parallel dsa_indexer_topk "
    "recompute_norm_num_layers recompute_activation_function_num_layers "
    "freeze_all_layers use_checkpoint_args yaml_cfg": DIFFERS,
}


def from_arguments(arguments: Mapping[str, Any], spell: Callable[[str], str] = as_flag) -> Reading:
    """Names are those of the flags or of Megatron's namespace, with underscores; values may be text.

    `world_size` and `nproc_per_node` give the cluster. `spell` writes a name as the user's file does.
    """
    values = dict(arguments)
    for flag, name in _NEGATIONS.items():
        try:
            values |= {name: False} if Settings(values, spell).on(flag) else {}
        except Unknown:
            values[name] = values[flag]
    args = Settings(values, spell)
    reading = _read(args)
    if "model" in reading.values and not reading.unknown:
        return reading
    return replace(reading, refine=lambda given: _read(_with_supplied(args, Settings(given))))


def _with_supplied(args: Settings, given: Settings) -> Settings:
    """Fill the gaps that other inputs have filled, since the split and the experts' degrees follow from them."""
    supplied = {
        name: given.raw(key)
        for name, key in _SUPPLIED.items()
        if isinstance(args.values.get(name), Unknown) and given.has(key)
    }
    if not has_shape(args) and given.has("model"):
        supplied |= {"dense": not given.has("model.moe")}
    args = args.with_values(supplied)
    return args.with_defaults({name: given.raw(_SUPPLIED[name]) for name in ("num_layers", "world_size")})


def _read(args: Settings) -> Reading:
    mindspeed = args.has(*_MINDSPEED.split())
    reading = Reading({"framework": "mindspeed" if mindspeed else "megatron"})
    if has_shape(args):
        fill_model(reading, args)
    _fill_job(reading, args, mindspeed)
    fill_pipeline(reading, args)
    reading.fill(
        "strategy",
        tp=lambda: _tp(args),
        cp=lambda: _cp(args),
        ep=lambda: _ep(args),
        etp=lambda: _etp(args),
        micro_batch=lambda: args.need("micro_batch_size"),
        sequence_parallel=lambda: args.on("sequence_parallel"),
        cp_mode=lambda: _cp_mode(args, mindspeed),
        zero=lambda: _zero(args),
        zero_group=lambda: _zero_group(args),
        overlap_dp=lambda: args.on("overlap_grad_reduce", "use_torch_fsdp2") or (_sharded(args) and _zero(args) >= 2),
        overlap_tp=lambda: args.on("tp_comm_overlap"),
        overlap_ep=lambda: args.on("overlap_moe_expert_parallel_comm"),
    )
    reading.fill("cluster", gpus=lambda: _gpus(args))
    with suppress(Unknown):  # the device has a usual node
        if per_node := args.count("nproc_per_node"):
            reading.values.setdefault("cluster", {})["gpus_per_node"] = per_node
    reading.notes += args.unmodelled(_UNMODELLED) + args.notes(_CAVEATS)
    if args.spell is as_flag:  # other front ends have their own defaults and checks
        reading.notes += slips(args, mindspeed=mindspeed)
    return reading


def _tp(args: Settings) -> int:
    return args.count("tensor_model_parallel_size", default=1)


def _cp(args: Settings) -> int:
    return args.count("context_parallel_size", "ds_sequence_parallel_size", default=1)


def _ep(args: Settings) -> int:
    degree = args.count("expert_model_parallel_size", "moe_expert_parallel_size", default=1)
    return degree * _tp(args) if args.on("moe_tp_extend_ep") else degree


def _etp(args: Settings) -> int:
    if args.on("dense", "moe_tp_extend_ep") or (has_shape(args) and not experts(args)):
        return 1
    if args.on("deepspeed") and not args.on("enable_expert_tensor_parallelism"):
        return 1
    return args.count("expert_tensor_parallel_size") or _tp(args)


def _gpus(args: Settings) -> int:
    if not (gpus := args.count("world_size")):
        raise Unknown("the file does not say how many GPUs run it")
    try:
        least = ranks(args) * math.lcm(_tp(args) * _cp(args), _ep(args) * _etp(args))
    except Unknown:
        return gpus
    if gpus % least:  # published scripts often default to one node, whatever their layout
        raise Unknown(f"the file starts {gpus} GPUs, but its layout needs a multiple of {least}")
    return gpus


def _cp_mode(args: Settings, mindspeed: bool) -> str:
    if _cp(args) == 1:
        return "ring"
    if args.has("ds_sequence_parallel_size"):
        return "a2a"
    if mindspeed and (args.has("context_parallel_algo") or not args.has("cp_comm_type")):
        modes = {"ulysses": "a2a", "kvallgather": "all_gather"}
        modes |= dict.fromkeys(("megatron", "hybrid", "adaptive", "hybrid_adaptive"), "ring")
        names = {f"{name}_cp_algo": mode for name, mode in modes.items()}
        return str(args.choice("context_parallel_algo", names, "ulysses_cp_algo"))
    kind = "".join(args.items("cp_comm_type")[:1])
    return {"a2a": "a2a", "all_gather": "all_gather", "allgather": "all_gather"}.get(kind, "ring")


def _sharded(args: Settings) -> bool:
    return args.on("use_megatron_fsdp", "use_custom_fsdp")


def _zero(args: Settings) -> int:
    if args.on("use_torch_fsdp2", "enable_zero3"):
        return 3
    if _sharded(args):
        levels = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
        return int(args.choice("data_parallel_sharding_strategy", levels, "optim_grads_params"))
    if args.on("deepspeed"):
        return args.count("zero_stage", default=1, least=0, most=3)
    return int(args.on("use_distributed_optimizer"))


def _zero_group(args: Settings) -> int | None:
    if (groups := args.count("num_distributed_optimizer_instances", default=1)) == 1:
        return None
    return max(1, _gpus(args) // (_tp(args) * ranks(args) * groups))


def _fill_job(reading: Reading, args: Settings, mindspeed: bool) -> None:
    recipes = {"delayed": "tensorwise", "custom": "tensorwise"} | {x: x for x in ("tensorwise", "blockwise", "mxfp8")}
    reading.fill(
        "job",
        seq_len=lambda: args.need("seq_length", "encoder_seq_length"),
        global_batch=lambda: _global_batch(args),
        precision=lambda: _precision(args),
        fp8_recipe=lambda: args.choice("fp8_recipe", recipes, "delayed"),
        attention=lambda: _attention(args, mindspeed),
        grad_dtype=lambda: _grad_dtype(args),
        fused_cross_entropy=lambda: args.on("cross_entropy_loss_fusion"),
        moe_routing=lambda: "balanced" if _balanced(args) else "dropless",
        moe_dispatcher=lambda: _dispatcher(args),
        cuda_graphs=lambda: (
            args.on("enable_cuda_graph", "external_cuda_graph")
            or args.word("cuda_graph_impl", default="none") != "none"
        ),
        lora_rank=lambda: args.count("lora_r", default=16) if args.has("lora_target_modules") else 0,
        optimizer_dtype=lambda: args.choice("exp_avg_dtype", _DTYPES, "fp32"),
        optimizer_offload=lambda: args.on("optimizer_cpu_offload", "swap_optimizer", "cpu_optimizer"),
        activation_offload=lambda: args.count("cpu_offloading_num_layers", default=0, least=0) > 0,
    )
    if not args.has("global_batch_size", "step_batch_size_schedule"):
        reading.micro_batches = 1


def _global_batch(args: Settings) -> int | None:
    if steps := args.items("step_batch_size_schedule"):  # "0:768 250B:1536"
        return whole(steps[-1].rpartition(":")[2], args.spell("step_batch_size_schedule"), least=1)
    return args.count("global_batch_size")


def _precision(args: Settings) -> str | None:
    if any(args.word(name) not in ("", "false") for name in ("fp8", "fp8_format", "fp4", "fp4_format")):
        return "fp8"
    if args.on("fp8_hybrid", "fp8_e4m3"):
        return "fp8"
    return "bf16" if args.on("bf16") else "fp16" if args.on("fp16") else None


def _grad_dtype(args: Settings) -> str:
    if args.on("grad_reduce_in_bf16") or args.choice("main_grads_dtype", _DTYPES, "fp32") == "bf16":
        return "bf16"
    return "bf16" if args.on("fp16") and not args.on("accumulate_allreduce_grads_in_fp32") else "fp32"


def _attention(args: Settings, mindspeed: bool) -> str:
    if args.on("use_flash_attn_v1"):
        return "flash1"
    if args.on(*_FLASH):
        return "flash"
    # Transformer Engine picks a fused kernel unasked. MindSpeed and Megatron-DeepSpeed do not use it by default.
    engine = args.word(
        "transformer_impl", default="local" if mindspeed or args.on("deepspeed") else "transformer_engine"
    )
    plain = engine == "local" or args.word("attention_backend").rpartition(".")[2] in ("unfused", "local")
    return "unfused" if plain else "flash"


def _balanced(args: Settings) -> bool:
    return args.on("moe_router_force_load_balancing", "fix_router") or args.number("moe_expert_capacity_factor") > 0


def _dispatcher(args: Settings) -> str:
    if args.word("moe_token_dispatcher_type") != "flex":
        return "alltoall"
    return "hybridep" if args.word("moe_flex_dispatcher_backend") == "hybridep" else "deepep"


_CAVEATS: Cases = [
    (
        lambda a: _precision(a) is None,
        "the file asks for neither bf16 nor fp16; fp32 is not modelled, so 16 bits are assumed",
    ),
    (
        lambda a: a.has("rampup_batch_size", "step_batch_size_schedule"),
        "the batch grows during the run; its final size is used",
    ),
    (lambda a: a.on("deepspeed"), "Megatron-DeepSpeed is priced and checked as Megatron"),
    (lambda a: "adam" not in a.word("optimizer", default="adam"), "the optimizer is priced as Adam"),
    (
        lambda a: has_shape(a) and a.count("num_query_groups", default=1) > 1 and not a.on("group_query_attention"),
        "--num-query-groups has no effect without --group-query-attention",
    ),
    (
        lambda a: (
            a.word("recompute_granularity") == "full"
            and a.word("recompute_method") == "uniform"
            and a.count("recompute_num_layers", default=1, least=0) > 1
        ),
        f"uniform recompute of several layers at once is priced as one at a time ({DIFFERS})",
    ),
    (
        lambda a: _cp(a) > 1 and ("hybrid" in a.word("context_parallel_algo") or "a2a+p2p" in a.word("cp_comm_type")),
        f"hybrid context parallelism is priced as a ring ({FASTER})",
    ),
    (
        lambda a: experts(a) and a.word("moe_token_dispatcher_type") == "allgather",
        f"the allgather dispatcher is priced as alltoall ({DIFFERS})",
    ),
    (
        lambda a: a.number("moe_expert_capacity_factor") not in (0, 1),
        f"the experts' capacity factor is priced as 1 ({DIFFERS})",
    ),
    (
        lambda a: a.on("optimizer_cpu_offload") and a.number("optimizer_offload_fraction", default=1) < 1,
        f"a part of the optimizer is offloaded, but it is priced as wholly offloaded ({MORE_MEMORY})",
    ),
    (
        lambda a: 0 < a.count("cpu_offloading_num_layers", default=0, least=0) < a.need("num_layers") - 1,
        f"some layers' activations are offloaded, but all are priced as offloaded ({MORE_MEMORY})",
    ),
    (
        lambda a: a.on("overlap_grad_reduce") and _zero(a) == 1 and not a.on("overlap_param_gather"),
        f"only the gradients' traffic overlaps, but the weights' is priced as overlapping too ({SLOWER})",
    ),
    (
        lambda a: (
            a.count("microbatch_group_size_per_virtual_pipeline_stage", "microbatch_group_size_per_vp_stage")
            not in (None, ranks(a))
        ),
        f"interleaving is priced with groups of pp micro-batches ({DIFFERS})",
    ),
    (
        lambda a: (
            a.on("no_overlap_p2p_communication", "no_gradient_accumulation_fusion") and not a.on("use_torch_fsdp2")
        ),
        f"pipeline overlap and gradient accumulation fusion are priced as on ({SLOWER})",
    ),
]
