"""MindSpeed's two YAML forms: Megatron's arguments, and the config of MindSpeed-LLM's FSDP2 trainer."""

from planner.frameworks.megatron.read_arguments import FrontEnd, from_settings
from planner.inputs.accounting import account
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings

_ONLY_IN_ITS_PARALLEL_SECTION = {"fsdp_size", "fsdp_modules", "ep_modules", "ep_dispatcher", "recompute_modules"}


def read(source: Source) -> Reading | None:
    if source.keys_at("language_model") and source.keys_at("model_parallel"):
        return _arguments(Settings(source.data))
    if source.keys_at("parallel") & _ONLY_IN_ITS_PARALLEL_SECTION and "training" in source.keys_at():
        return _fsdp2(Settings(source.data), source)
    return None


def _arguments(file: Settings) -> Reading:
    """Megatron's `--yaml-cfg` form. Its dump holds both the flags' names and the config's, and either may be set."""
    args = file.flattened("", "language_model", "model_parallel")
    defaults: dict[str, object] = {"group_query_attention": args.has("num_query_groups")}
    if args.has("nproc_per_node"):
        defaults["world_size"] = args.need("nproc_per_node") * args.count("nnodes", default=1)
    if args.word("activation_func") == "swiglu":
        args = args.with_values({"swiglu": True})
    return from_settings(args.with_defaults(defaults), FrontEnd())


def _fsdp2(file: Settings, source: Source) -> Reading:
    split = file.section("parallel")
    reading = Reading({"framework": "fsdp"})
    fill_named_model(reading, file.raw("model.model_name_or_path"), source.path.parent)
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
        optimizer=lambda: "muon" if file.word("training.optimizer") == "muon" else None,
        meta_device_init=lambda: file.on("model.init_model_with_meta_device"),
    )
    reading.count_micro_batches(lambda: file.count("training.gradient_accumulation_steps", default=1))
    if not split.has("fsdp_size"):
        reading.notes.append("the file leaves its degrees to the launch script, so FSDP over all devices is assumed")
    account(reading, file, "mindspeed-fsdp2")
    return reading
