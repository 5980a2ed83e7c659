"""The degrees, the sharding and the overlaps that Megatron's arguments ask for."""

import math

from planner.frameworks.megatron.read_model import has_experts
from planner.frameworks.megatron.read_pipeline import ranks
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import Settings

ZERO_OF_STRATEGY = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_CP_MODE_OF_COMM_TYPE = {"a2a": "a2a", "all_gather": "all_gather", "allgather": "all_gather"}
_CP_MODE_OF_ALGORITHM = {
    "ulysses_cp_algo": "a2a",
    "kvallgather_cp_algo": "all_gather",
    "megatron_cp_algo": "ring",
    "hybrid_cp_algo": "ring",
    "adaptive_cp_algo": "ring",
    "hybrid_adaptive_cp_algo": "ring",
}


def fill_strategy(reading: Reading, args: Settings, *, is_mindspeed: bool) -> None:
    reading.fill(
        "strategy",
        tp=lambda: _tp(args),
        cp=lambda: cp(args),
        ep=lambda: _ep(args),
        etp=lambda: _etp(args),
        micro_batch=lambda: args.need("micro_batch_size"),
        sequence_parallel=lambda: args.on("sequence_parallel"),
        cp_mode=lambda: _cp_mode(args, is_mindspeed),
        zero=lambda: zero(args),
        zero_group=lambda: _zero_group(args),
        overlap_dp=lambda: _overlaps_dp(args),
        overlap_tp=lambda: args.on("tp_comm_overlap"),
        overlap_ep=lambda: args.on("overlap_moe_expert_parallel_comm"),
        activation_offload_share=lambda: _offloaded_share(args),
    )


def _tp(args: Settings) -> int:
    return args.count("tensor_model_parallel_size", "model_parallel_size", default=1)


def cp(args: Settings) -> int:
    return args.count("context_parallel_size", "ds_sequence_parallel_size", default=1)


def _ep(args: Settings) -> int:
    degree = args.count("expert_model_parallel_size", "moe_expert_parallel_size", default=1)
    if args.on("moe_tp_extend_ep"):  # MindSpeed: the TP ranks hold other experts, not slices
        return degree * _tp(args)
    return degree


def _etp(args: Settings) -> int:
    if has_experts(args) is False or args.on("moe_tp_extend_ep"):
        return 1
    if args.on("deepspeed") and not args.on("enable_expert_tensor_parallelism"):
        return 1
    return args.count("expert_tensor_parallel_size") or _tp(args)


def gpus(args: Settings) -> int:
    started = args.count("world_size")
    if not started:
        raise Unknown("the file does not say how many GPUs run it")
    try:
        least = ranks(args) * math.lcm(_tp(args) * cp(args), _ep(args) * _etp(args))
    except Unknown:
        return started
    if started % least:  # published scripts often default to one node, whatever their layout
        raise Unknown(f"the file starts {started} GPUs, but its layout needs a multiple of {least}")
    return started


def _cp_mode(args: Settings, is_mindspeed: bool) -> str:
    if cp(args) == 1:
        return "ring"
    if args.has("ds_sequence_parallel_size"):
        return "a2a"
    if is_mindspeed and (args.states("context_parallel_algo") or not args.has("cp_comm_type")):
        return args.choice("context_parallel_algo", _CP_MODE_OF_ALGORITHM, "megatron_cp_algo")
    first_layers_type = next(iter(args.items("cp_comm_type")), "p2p")
    return _CP_MODE_OF_COMM_TYPE.get(first_layers_type, "ring")


def uses_megatron_fsdp(args: Settings) -> bool:
    return args.on("use_megatron_fsdp", "use_custom_fsdp")


def has_deepspeeds_bf16_pipeline(args: Settings) -> bool:
    """Its optimizer shards its state over the replicas even at stage 0. BLOOM was trained so."""
    return args.uses("bf16") and not args.uses("no_pipeline_parallel")


def zero(args: Settings) -> int:
    if args.on("use_torch_fsdp2", "enable_zero3"):
        return 3
    if uses_megatron_fsdp(args):
        return args.choice("data_parallel_sharding_strategy", ZERO_OF_STRATEGY, "optim_grads_params")
    if args.on("deepspeed"):
        stage = args.count("zero_stage", default=1, least=0, most=3)
        return max(stage, 1) if has_deepspeeds_bf16_pipeline(args) else stage
    if args.on("use_distributed_optimizer", "use_layer_wise_distributed_optimizer"):
        return 1
    return 1 if args.word("optimizer") == "dist_muon" else 0


def _zero_group(args: Settings) -> int | None:
    groups = args.count("num_distributed_optimizer_instances", default=1)
    if groups == 1:
        return None
    return max(1, gpus(args) // (_tp(args) * ranks(args) * groups))


def _overlaps_dp(args: Settings) -> bool:
    """Either FSDP overlaps its traffic unasked."""
    if args.on("overlap_grad_reduce", "use_torch_fsdp2"):
        return True
    return uses_megatron_fsdp(args) and zero(args) >= 2


def offloaded_layers(args: Settings) -> int:
    """The flags have only the count. Megatron's config has a switch beside it."""
    count = args.count_or_zero("cpu_offloading_num_layers")
    return count if args.on("cpu_offloading", default=True) else 0


def _offloaded_share(args: Settings) -> float | None:
    count = offloaded_layers(args)
    if not count or not args.has("num_layers"):
        return None
    layers = args.need("num_layers")
    if count >= layers - 1:  # the last layer's activations always stay, so this is all that can be offloaded
        return None
    return count / layers
