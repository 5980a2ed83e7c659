"""MindSpeed's two YAML forms: Megatron's arguments, and the config of MindSpeed-LLM's FSDP2 trainer."""

from planner.frameworks.megatron.read_arguments import from_arguments
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings


def read(source: Source) -> Reading | None:
    keys = source.keys_at()
    if "language_model" in keys and source.keys_at("model_parallel"):
        return _arguments(Settings(source.data))
    if source.keys_at("parallel") and "training" in keys and keys & {"model", "data"}:
        return _fsdp2(Settings(source.data))
    return None


def _arguments(file: Settings) -> Reading:
    """Megatron's `--yaml-cfg` form. Its dump holds both the flags' names and the config's, and either may be set."""
    sections = [file.section(name).values for name in ("language_model", "model_parallel")]
    args = Settings(
        {key: value for part in (file.values, *sections) for key, value in part.items() if value is not None}
    )
    derived = {"swiglu": True} if args.word("activation_func") == "swiglu" else {}
    args = args.with_defaults({"group_query_attention": args.has("num_query_groups")}).with_values(derived)
    if args.has("nproc_per_node"):
        args = args.with_defaults({"world_size": args.need("nproc_per_node") * args.count("nnodes", default=1)})
    return from_arguments({**args.defaults, **args.values}, str)


def _fsdp2(file: Settings) -> Reading:
    split, reading = file.section("parallel"), Reading({"framework": "fsdp"})
    reading.unknown["model"] = "the file only names a Hugging Face model"
    reading.unknown["cluster.gpus"] = "the launch script gives the number of devices"
    reading.fill(
        "strategy",
        tp=lambda: split.count("tp_size", default=1),
        cp=lambda: split.count("cp_size", default=1),
        ep=lambda: split.count("ep_size", default=1),
        cp_mode=lambda: "a2a" if split.word("cp_type", default="ulysses") == "ulysses" else "ring",
        micro_batch=lambda: file.need("training.per_device_train_batch_size"),
        zero=lambda: 3,
        zero_group=lambda: split.count("fsdp_size"),
        recompute_layers=lambda: "all" if split.on("recompute") else 0,
    )
    reading.fill(
        "job",
        seq_len=lambda: file.need("data.cutoff_len"),
        grad_dtype=lambda: "bf16" if "16" in split.word("reduce_dtype") else "fp32",
        fused_cross_entropy=lambda: False,
    )
    reading.count_micro_batches(lambda: file.count("training.gradient_accumulation_steps", default=1))
    if not split.has("fsdp_size"):
        reading.notes.append("the file leaves its degrees to the launch script, so FSDP over all devices is assumed")
    return reading
