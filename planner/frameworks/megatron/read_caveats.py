"""What a plan read from Megatron's arguments would hide: settings priced as something near, and mistakes."""

import re
from collections.abc import Iterator
from contextlib import suppress

from planner.frameworks.megatron.read_job import precision
from planner.frameworks.megatron.read_layers import HYBRID
from planner.frameworks.megatron.read_model import has_experts, has_shape
from planner.frameworks.megatron.read_pipeline import leaves_a_remainder, ranks
from planner.frameworks.megatron.read_strategy import cp, uses_megatron_fsdp, zero
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import DIFFERS, FASTER, LESS_MEMORY, MORE_MEMORY, SLOWER, Cases, Settings
from planner.plan import doubt_about

LARGE_MASK_TOKENS = 4096  # from here, building a sample's mask takes as long as a small model's pass
# Programs that take Megatron's flags, and do something other than train a language model that reads left to right.
_OTHER_PROGRAM = re.compile(
    r"(?:\b|_)(bert|t5|retro|ict|vision|vlm|llava|multimodal|sora|rl|inference|generation|evaluation)(?:\b|_)"
)
_MEGATRONS_PROGRAM = re.compile(r"pretrain_|posttrain_|megatron|sft\.py|pt\.py")
# Many a training script has a --num-layers and a --micro-batch-size. These tell Megatron and its forks apart.
_ONLY_IN_MEGATRON = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "use_distributed_optimizer",
    "untie_embeddings_and_output_weights",
    "disable_bias_linear",
    "tokenizer_type",
    "train_iters",
    "train_samples",
    "actor_num_nodes",
)
# Values of --spec whose layers the other flags describe in full.
_DESCRIBED_SPEC = re.compile(
    r"\blocal\b|gpt_layer_specs|(hybrid|mamba)_stack_spec|\.(deepseek|qwen3|qwen3_next|qwen2_moe|llama)_spec\b"
)
# Settings that the reader compares with a few words, and all the words that Megatron and its forks have for them.
_WORDS = {
    "attention_backend": "auto flash fused unfused local flash_2 flash_3 flash_4",
    "transformer_impl": "local transformer_engine",
    "moe_token_dispatcher_type": "allgather alltoall alltoall_seq flex",
    "moe_flex_dispatcher_backend": "deepep deepepv2 hybridep ncclep",
    "cross_entropy_fusion_impl": "native te liger",
    "cuda_graph_impl": "none local transformer_engine full_iteration",
    "cp_comm_type": "p2p a2a all_gather allgather a2a+p2p",
    "position_embedding_type": "learned_absolute absolute rope rotary yarn mrope alibi relative none",
    "normalization": "layernorm layernorm1p rmsnorm",
    "schedules_method": "dualpipev",
    "attention_head_type": "multihead multiquery",
    "experimental_attention_variant": "gdn gated_delta_net dsa",
}


def _trains_in_fp32(args: Settings) -> bool:
    return precision(args) == "fp32" and args.word("priced_precision", default="fp32") == "fp32"


def _has_other_optimizer(args: Settings) -> bool:
    return not re.search("adam|muon", args.word("optimizer", default="adam"))


def _ignores_query_groups(args: Settings) -> bool:
    if not has_shape(args) or args.on("group_query_attention"):
        return False
    return args.count("num_query_groups", default=1) not in (1, args.count("num_attention_heads"))


def _recomputes_layers_in_runs(args: Settings) -> bool:
    if args.on("checkpoint_activations"):
        return args.count_or_zero("checkpoint_num_layers") > 1
    is_uniform = args.word("recompute_granularity") == "full" and args.word("recompute_method") == "uniform"
    return is_uniform and args.count_or_zero("recompute_num_layers") > 1


def _mixes_cp_modes(args: Settings) -> bool:
    return cp(args) > 1 and ("hybrid" in args.word("context_parallel_algo") or "a2a+p2p" in args.word("cp_comm_type"))


def _dispatches_with(args: Settings, kind: str) -> bool:
    return bool(has_experts(args)) and args.word("moe_token_dispatcher_type") == kind


def _has_other_flex_backend(args: Settings) -> bool:
    return _dispatches_with(args, "flex") and args.word("moe_flex_dispatcher_backend") in ("ncclep", "deepepv2")


def _offloads_part_of_optimizer(args: Settings) -> bool:
    return args.on("optimizer_cpu_offload") and args.number("optimizer_offload_fraction", default=1) < 1


def _overlaps_only_gradients(args: Settings) -> bool:
    return args.on("overlap_grad_reduce") and zero(args) == 1 and not args.on("overlap_param_gather")


def _has_other_group_size(args: Settings) -> bool:
    size = args.count("microbatch_group_size_per_virtual_pipeline_stage", "microbatch_group_size_per_vp_stage")
    return size not in (None, ranks(args))


def _has_fp8_moments(args: Settings) -> bool:
    return any(args.word(name).endswith(("fp8", "uint8")) for name in ("exp_avg_dtype", "exp_avg_sq_dtype"))


def _has_unequal_moments(args: Settings) -> bool:
    widths = {"32" in args.word(name, default="fp32") for name in ("exp_avg_dtype", "exp_avg_sq_dtype")}
    return len(widths) > 1


def _shards_over_replicas_too(args: Settings) -> bool:
    return uses_megatron_fsdp(args) and args.word("outer_dp_sharding_strategy", default="no_shard") != "no_shard"


def _masks_unpriced_documents(args: Settings) -> bool:
    return args.on("reset_attention_mask", "dataloader_inter_document_masking") and not args.on("documents_are_priced")


def _pads_muons_shards(args: Settings) -> bool:
    is_compact = args.word("layer_wise_param_layout") == "compact" or args.on("no_use_layer_wise_param_layout")
    is_compact = is_compact or not args.on("use_layer_wise_param_layout", default=True)
    return "muon" in args.word("optimizer") and zero(args) == 1 and not is_compact


def _rebuilds_a_large_mask(args: Settings) -> bool:
    """GPTDataset keeps its mask only if no setting makes it look for the ends of documents."""
    is_large = args.count("seq_length", default=0) >= LARGE_MASK_TOKENS
    is_rebuilt = args.on("eod_mask_loss", "reset_position_ids", "reset_attention_mask")
    return is_large and is_rebuilt and args.on("create_attention_mask_in_dataloader")


_CAVEATS: Cases = [
    (_trains_in_fp32, "the file asks for neither bf16 nor fp16, so it trains in fp32"),
    (
        lambda args: args.has("rampup_batch_size", "step_batch_size_schedule"),
        "the batch grows during the run; its final size is used",
    ),
    (lambda args: args.on("deepspeed"), "Megatron-DeepSpeed is priced and checked as Megatron"),
    (_has_other_optimizer, "the optimizer is priced as Adam"),
    (_ignores_query_groups, "--num-query-groups has no effect without --group-query-attention"),
    (_recomputes_layers_in_runs, f"recompute of several layers at once is priced as one at a time ({DIFFERS})"),
    (_mixes_cp_modes, f"hybrid context parallelism is priced as a ring ({FASTER})"),
    (lambda args: _dispatches_with(args, "allgather"), f"the allgather dispatcher is priced as alltoall ({DIFFERS})"),
    (_has_other_flex_backend, f"the flex dispatcher's back end is priced as DeepEP ({DIFFERS})"),
    (
        lambda args: args.number("moe_expert_capacity_factor") not in (0, 1),
        f"the experts' capacity factor is priced as 1 ({DIFFERS})",
    ),
    (_has_fp8_moments, f"Adam's fp8 moments are priced in 16 bits ({LESS_MEMORY})"),
    (_has_unequal_moments, f"both of Adam's moments are priced in the type of the first ({DIFFERS})"),
    (
        _overlaps_only_gradients,
        f"only the gradients' traffic overlaps, but the weights' is priced as overlapping too ({SLOWER})",
    ),
    (_has_other_group_size, f"interleaving is priced with groups of pp micro-batches ({DIFFERS})"),
    (_shards_over_replicas_too, f"not modelled: --outer-dp-sharding-strategy ({LESS_MEMORY})"),
    (
        _masks_unpriced_documents,
        f"attention is masked by document; without --document-tokens it is priced over whole sequences ({FASTER})",
    ),
    (
        _rebuilds_a_large_mask,
        "the data loader builds a dense attention mask for each sample, which takes 0.3 s at 8,192 tokens "
        f"({SLOWER}). Transformer Engine's causal attention ignores it: add --no-create-attention-mask-in-dataloader",
    ),
]


def add_caveats(reading: Reading, args: Settings) -> None:
    reading.notes += args.notes(_CAVEATS)
    partly_offloaded = f"a partly offloaded optimizer is priced as wholly offloaded ({MORE_MEMORY})"
    for note in args.notes([(_offloads_part_of_optimizer, partly_offloaded)]):
        reading.warn_of_more_memory(args.spell("optimizer_offload_fraction"), note)
    padded = f"Muon's shards are priced as with --layer-wise-param-layout compact, and not padded ({MORE_MEMORY})"
    for note in args.notes([(_pads_muons_shards, padded)]):
        reading.warn_of_more_memory(args.spell("optimizer"), note)
    program = str(args.peek("program") or "").rpartition("/")[2]
    if _OTHER_PROGRAM.search(program):
        reading.notes.append(f"{program[:80]} is priced as training a GPT model with these flags")
        reading.doubts.append(program[:80])
    elif program and not _MEGATRONS_PROGRAM.search(program) and not args.states(*_ONLY_IN_MEGATRON):
        reading.notes.append(
            f"{program[:80]} is read as a Megatron script, though it has no flag that only Megatron has"
        )
        reading.doubts.append(program[:80])
    if _has_undescribed_spec(args):
        spec = args.spell("spec")
        reading.notes.append(f"{spec} builds the layers in Python; they are priced as the other flags describe them")
        reading.doubts.append(spec)
    for spelt, word in _other_words(args):
        reading.notes.append(f"not modelled: {spelt} {word[:40]} ({DIFFERS})")
        reading.doubts.append(spelt)
    with suppress(Unknown):
        if sharded := _extra_shards(args):
            reading.notes.append(f"not modelled: {', '.join(sharded)} ({LESS_MEMORY})")
            reading.doubts += sharded


def _other_words(args: Settings) -> Iterator[tuple[str, str]]:
    for name, known in _WORDS.items():
        with suppress(Unknown):
            words = [word.lower().rpartition(".")[2] for word in args.items(name)]
            if others := [word for word in words if word not in known.split()]:
                yield args.spell(name), others[0]


def _extra_shards(args: Settings) -> list[str]:
    """The settings that split each weight, or the sequence, over more ranks than TP does."""
    tp = args.count("tensor_model_parallel_size", default=1)
    degrees = {
        "tensor_parallel_num_weight_shards": tp,
        "tensor_parallel_num_sequence_shards": tp,
        "expert_tensor_parallel_num_weight_shards": args.count("expert_tensor_parallel_size", default=tp),
    }
    return [args.spell(name) for name, degree in degrees.items() if args.count(name, default=degree) > degree]


def _has_undescribed_spec(args: Settings) -> bool:
    if not args.uses("spec"):
        return False
    spec = str(args.peek("spec"))
    if "stack_spec" in spec and not args.has(*HYBRID):  # every layer is then a Mamba layer, or ratios decide
        return True
    return not _DESCRIBED_SPEC.search(spec)


def _passes_last_position(args: Settings) -> bool:
    positions = args.count("max_position_embeddings")
    return positions is not None and args.count("seq_length", default=1) > positions


_REFUSALS: Cases = [
    (
        leaves_a_remainder,
        "the stages do not divide the layers. They are priced as evenly as can be, "
        "and `planner export` writes the layout that this needs",
    ),
    (
        lambda args: args.word("recompute_granularity") == "full" and not args.has("recompute_method"),
        "--recompute-granularity full needs --recompute-method. It is priced as uniform",
    ),
    (_passes_last_position, "--seq-length is above --max-position-embeddings"),
    (
        lambda args: args.on("overlap_param_gather") and not args.on("overlap_grad_reduce", "use_megatron_fsdp"),
        "--overlap-param-gather needs --overlap-grad-reduce",
    ),
]


def add_mistakes(reading: Reading, args: Settings, *, is_mindspeed: bool) -> None:
    """For a command line, once the reading has its doubts."""
    doubt = doubt_about(reading.doubts)
    reading.notes += [f"Megatron would refuse this: {refusal}{doubt}" for refusal in args.notes(_REFUSALS)]
    has_details = args.has("recompute_method", "recompute_num_layers", "recompute_modules")
    if has_details and not args.has("recompute_granularity", "recompute_activations"):
        reading.notes.append("the recompute flags have no effect without --recompute-granularity")
    with suppress(Unknown):
        fusions = ["moe_grouped_gemm"] if is_mindspeed else ["moe_grouped_gemm", "moe_permute_fusion"]
        absent = [args.spell(name) for name in fusions if not args.on(name)]
        if absent and has_experts(args) and not args.on("deepspeed"):
            reading.notes.append(f"the experts are priced as if {' and '.join(absent)} were given ({SLOWER})")
