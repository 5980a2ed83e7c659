"""The batch, the precision and the kernels that Megatron's arguments ask for."""

from typing import get_args

from planner.frameworks.megatron.read_model import has_experts
from planner.frameworks.megatron.read_strategy import offloaded_layers, uses_megatron_fsdp, zero
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings, whole
from simulator.spec.job import LoraTarget

# A plan tells only 32 bits from fewer.
_WIDTHS = {"auto": "fp32", "fp32": "fp32", "float32": "fp32"} | dict.fromkeys(
    ("bf16", "bfloat16", "fp16", "float16", "fp8", "uint8"), "bf16"
)
_FP8_RECIPES = {
    "delayed": "delayed",
    "tensorwise": "tensorwise",
    "custom": "tensorwise",
    "blockwise": "blockwise",
    "mxfp8": "mxfp8",
}
_FLASH = ("use_flash_attn", "use_flash_attn_v2", "use_flash_attn_triton", "use_flash_attn_builder")
# The matrices that an adapter's target covers, by Megatron's names for them, old and new, and by Hugging Face's.
_LORA_TARGETS = {
    "linear_qkv": ("q", "k", "v"),
    "query_key_value": ("q", "k", "v"),
    "linear_proj": ("o",),
    "dense": ("o",),
    "linear_fc1": ("gate", "up"),
    "dense_h_to_4h": ("gate", "up"),
    "linear_fc2": ("down",),
    "dense_4h_to_h": ("down",),
    **{f"linear_{target}": (target,) for target in ("q", "k", "v")},
    **{f"linear_fc1_{target}": (target,) for target in ("gate", "up")},
    **{f"{target}_proj": (target,) for target in get_args(LoraTarget)},
}
# What a graph of the whole step needs if there are experts, so its price includes them.
_FOR_GRAPHED_EXPERTS = ("moe_expert_rank_capacity_factor", "moe_paged_stash", "use_transformer_engine_op_fuser")
MINDSPEED_LORA_RANK = 16


def fill_job(reading: Reading, args: Settings, *, is_mindspeed: bool) -> None:
    reading.fill(
        "job",
        seq_len=lambda: args.need("seq_length", "encoder_seq_length"),
        global_batch=lambda: _global_batch(args),
        precision=lambda: precision(args),
        fp8_recipe=lambda: args.choice("fp8_recipe", _FP8_RECIPES, "delayed") if _runs_in(args, "fp8") else None,
        fp8_param_gather=lambda: _gathers_low_precision(args),
        fp8_attention=lambda: (
            args.on("fp8_dot_product_attention", "fp8_multi_head_attention") and _runs_in(args, "fp8")
        ),
        attention=lambda: _attention(args),
        attention_kernel=lambda: _attention_kernel(args),
        dataloader_mask=lambda: args.on("create_attention_mask_in_dataloader"),
        grad_dtype=lambda: _grad_dtype(args),
        fused_cross_entropy=lambda: args.on("cross_entropy_loss_fusion"),
        loss_kernel=lambda: None if is_mindspeed else _loss_kernel(args),
        fused_activation=lambda: _fused_activation(args, is_mindspeed),
        moe_routing=lambda: _routing(args),
        moe_dispatcher=lambda: _dispatcher(args),
        cuda_graphs=lambda: _has_graphs(args),
        cuda_graph_scope=lambda: _graph_scope(args),
        optimizer=lambda: "muon" if "muon" in args.word("optimizer") else None,
        master_weights=lambda: _master_weights(args),
        optimizer_dtype=lambda: args.choice("exp_avg_dtype", _WIDTHS, "fp32"),
        optimizer_offload=lambda: _offloads_optimizer(args),
        activation_offload=lambda: offloaded_layers(args) > 0,
        meta_device_init=lambda: _builds_in_shards(args),
        fsdp_double_buffer=lambda: args.on("fsdp_double_buffer") and uses_megatron_fsdp(args),
        expandable_segments=lambda: args.peek("expandable_segments"),
    )
    if args.has("lora_target_modules"):
        reading.fill(
            "job",
            lora_rank=lambda: args.count("lora_r", default=MINDSPEED_LORA_RANK),
            lora_targets=lambda: _lora_targets(args, reading.notes),
            lora_dropout=lambda: args.number("lora_dropout"),
            base_weights=lambda: "nf4" if args.on("qlora") else None,
        )
    if not args.has("global_batch_size", "step_batch_size_schedule"):
        reading.micro_batches = 1


def _global_batch(args: Settings) -> int | None:
    steps = args.items("step_batch_size_schedule")  # such as "0:768 250B:1536"
    if steps:
        return whole(steps[-1].rpartition(":")[2], args.spell("step_batch_size_schedule"), least=1)
    return args.count("global_batch_size")


def _asks_for_fp8(args: Settings) -> bool:
    if args.word("fp8", "fp8_format") not in ("", "false"):
        return True
    return args.on("fp8_hybrid", "fp8_e4m3")


def precision(args: Settings) -> str:
    if args.word("fp4", "fp4_format") not in ("", "false"):
        return "nvfp4"
    if _asks_for_fp8(args):
        return "fp8"
    if args.on("bf16"):
        return "bf16"
    return "fp16" if args.on("fp16") else "fp32"


def _runs_in(args: Settings, *precisions: str) -> bool:
    """Where a script leaves the precision open, another input decides."""
    try:
        return precision(args) in precisions
    except Unknown:
        return args.word("priced_precision") in precisions


def _gathers_low_precision(args: Settings) -> bool | None:
    if not _runs_in(args, "fp8", "nvfp4"):
        return None
    return args.on("fp8_param_gather", "fp8_param", "fp4_param_gather", "fp4_param")


def _grad_dtype(args: Settings) -> str:
    if uses_megatron_fsdp(args) and args.word("megatron_fsdp_main_grads_dtype", default="auto") != "auto":
        return args.choice("megatron_fsdp_main_grads_dtype", _WIDTHS, "auto")
    if args.on("grad_reduce_in_bf16") or args.choice("main_grads_dtype", _WIDTHS, "fp32") == "bf16":
        return "bf16"
    if args.on("fp16") and not args.on("accumulate_allreduce_grads_in_fp32"):
        return "bf16"
    return "fp32"


def _attention(args: Settings) -> str | None:
    """None: Transformer Engine picks a fused kernel unasked, if the device has one."""
    if args.on("use_flash_attn_v1"):
        return "flash1"
    if args.on(*_FLASH):
        return "flash"
    backend = args.word("attention_backend").rpartition(".")[2]
    if args.word("transformer_impl") == "local" or backend in ("unfused", "local"):
        return "unfused"
    if args.word("priced_precision") == "fp32":  # no fused kernel takes 32 bits
        return "unfused"
    return None


def _attention_kernel(args: Settings) -> str | None:
    """None unless the arguments pin it. ms-swift writes the version into the back end's name, as in flash_3."""
    backend = args.word("attention_backend").rpartition(".")[2]
    if backend == "fused":
        return "cudnn"
    version = args.word("flash_attention_version") or backend.removeprefix("flash_")
    if version in ("2", "3", "4") and backend.startswith("flash"):
        return f"flash{version}"
    return "flash2" if args.on("use_flash_attn_v2") else None


def _loss_kernel(args: Settings) -> str | None:
    """Only Transformer Engine's and Liger's losses work in place, which is the best that Megatron has."""
    if args.on("cross_entropy_loss_fusion") and args.word("cross_entropy_fusion_impl", default="native") == "native":
        return "native"
    return None


def _fused_activation(args: Settings, is_mindspeed: bool) -> bool | None:
    """False or None, as a fused activation is the framework's habit."""
    if is_mindspeed and args.on("swiglu"):
        is_fused = args.on("use_fused_swiglu")
    elif args.on("quick_geglu"):
        return None if args.on("bias_gelu_fusion", default=True) else False
    else:
        is_fused = args.on("bias_swiglu_fusion", "bias_activation_fusion", default=True)
    if is_fused or args.on("use_te_activation_func"):
        return None
    is_gated = args.on("swiglu", "gated_linear_unit", default=True)
    return False if is_gated else None


def _routing(args: Settings) -> str:
    if args.on("moe_router_force_load_balancing", "fix_router") or args.number("moe_expert_capacity_factor") > 0:
        return "balanced"
    if args.on("deepspeed") and has_experts(args) and not args.on("disable_moe_token_dropping"):
        return "balanced"  # DeepSpeed's experts have a capacity
    return "dropless"


def _dispatcher(args: Settings) -> str:
    if args.word("moe_token_dispatcher_type") != "flex":
        return "alltoall"
    return "hybridep" if args.word("moe_flex_dispatcher_backend") == "hybridep" else "deepep"


def _has_graphs(args: Settings) -> bool:
    if args.on("enable_cuda_graph", "external_cuda_graph"):
        return True
    return args.word("cuda_graph_impl", default="none") != "none"


def _graph_scope(args: Settings) -> str | None:
    scopes = (args.word(name) for name in ("cuda_graph_impl", "cuda_graph_scope", "cuda_graph_modules"))
    if any("full_iteration" in scope for scope in scopes) and _has_graphs(args):
        args.accept(*_FOR_GRAPHED_EXPERTS)
        return "step"
    return None


def _offloads_optimizer(args: Settings) -> bool:
    return args.on("optimizer_cpu_offload", "swap_optimizer", "cpu_optimizer")


def _master_weights(args: Settings) -> str | None:
    """`remainders` stands for any master weight of 2 bytes."""
    if args.on("reuse_fp32_param"):  # MindSpeed's name for the same saving
        return "remainders"
    if not args.on("use_precision_aware_optimizer") or _offloads_optimizer(args):
        return None
    if args.choice("main_params_dtype", _WIDTHS, "fp32") == "bf16":
        return "remainders"
    if _runs_in(args, "fp8") and args.word("fp8_recipe", default="delayed") != "delayed":
        return None  # Transformer Engine's Adam cannot write such weights, so Megatron keeps the masters itself
    # The remainder is what a bf16 weight lacks of its fp32 master.
    if args.on("bf16") and args.on("store_param_remainders", default=True):
        return "remainders"
    return None


def _builds_in_shards(args: Settings) -> bool | None:
    """Whether FSDP spares a device the whole model at the start. None where the question does not arise."""
    try:
        if zero(args) < 2 or args.on("deepspeed"):
            return None
    except Unknown:
        return None
    return args.on("init_model_with_meta_device", "use_cpu_initialization")


def _lora_targets(args: Settings, notes: list[str]) -> list[str] | None:
    """None for all of them."""
    # A target may be a pattern, such as *.layers.0.*.linear_qkv.
    named = [target.rpartition(".")[2] for target in args.items("lora_target_modules")]
    if "all-linear" in named or named == ["True"]:
        return None
    others = [name for name in named if name not in _LORA_TARGETS]
    if others:
        notes.append(f"adapters on {', '.join(others)[:200]} are priced as adapters on all of a layer's matrices")
        return None
    covered = {matrix for name in named for matrix in _LORA_TARGETS[name]}
    return [matrix for matrix in get_args(LoraTarget) if matrix in covered] or None
