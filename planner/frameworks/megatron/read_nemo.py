"""NeMo 1's Hydra YAML, read as the Megatron arguments that it stands for."""

from collections.abc import Callable
from typing import Any

from planner.frameworks.megatron.read_arguments import FrontEnd, from_settings
from planner.inputs.interpolation import resolved
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings

_ONLY_IN_ITS_MODEL = {"encoder_seq_length", "mcore_gpt", "megatron_amp_O2", "activations_checkpoint_granularity"}
_BATCH = {"micro_batch_size", "global_batch_size"}
# Megatron's names, and NeMo's within `model`.
_NAMES = {
    "seq_length": "data.seq_length data.train_ds.max_seq_length encoder_seq_length",
    "vocab_size": "override_vocab_size vocab_size",
    "add_bias_linear": "bias",
    "add_qkv_bias": "qkv_bias",
    "activation_func": "activation",
    "recompute_granularity": "activations_checkpoint_granularity",
    "recompute_method": "activations_checkpoint_method",
    "recompute_num_layers": "activations_checkpoint_num_layers",
    "tp_comm_overlap": "ub_tp_comm_overlap",
    "use_flash_attn": "use_flash_attention",
    "overlap_grad_reduce": "optim.overlap_grad_sync",
    "overlap_param_gather": "optim.overlap_param_sync",
    "reset_attention_mask": "data.reset_attention_mask",
    "optimizer": "optim.name",
    "fp8_param_gather": "fp8_params",
    "use_torch_fsdp2": "fsdp",
    "lora_r": "peft.lora_tuning.adapter_dim",
    "lora_dropout": "peft.lora_tuning.adapter_dropout",
}
_LORA_TARGETS = {
    "attention_qkv": "linear_qkv",
    "attention_dense": "linear_proj",
    "mlp_fc1": "linear_fc1",
    "mlp_fc2": "linear_fc2",
    "attention": "linear_qkv linear_proj",
    "mlp": "linear_fc1 linear_fc2",
    "all": "all-linear",
}


def read(source: Source) -> Reading | None:
    # NeMo's launcher mounts the file under `training`, and so do its overrides.
    path = ("training",) if source.keys_at("training", "model") else ()
    model = source.keys_at(*path, "model")
    has_lightning = source.keys_at(*path) & {"trainer", "exp_manager"}
    if not (model & _ONLY_IN_ITS_MODEL or (has_lightning and model & _BATCH)):
        return None
    file = Settings(resolved(source.data["training"] if path else source.data))
    args = file.flattened("", "model").renamed(_NAMES)
    # Its builds of Megatron are older than the default dispatcher and grouped matmul of today's.
    args = args.with_defaults({"moe_grouped_gemm": False, "moe_token_dispatcher_type": "allgather"})
    return from_settings(args.with_rules(_rules(file, args)), FrontEnd("nemo", _finish))


def _rules(file: Settings, args: Settings) -> dict[str, Callable[[], Any]]:
    def precision() -> str:
        return file.word("trainer.precision", "model.precision")

    def per_node() -> int | None:
        devices = file.count("trainer.devices", default=-1, least=-1)  # -1: all that a node has
        return devices if devices > 0 else None

    def world_size() -> int | None:
        devices = per_node()
        return devices and devices * file.count("trainer.num_nodes", default=1)

    def lora_targets() -> str | None:
        if args.word("peft.peft_scheme") not in ("lora", "qlora"):
            return None
        named = args.items("peft.lora_tuning.target_modules") or ["attention_qkv"]
        return " ".join(_LORA_TARGETS.get(name, name) for name in named)

    return {
        "world_size": world_size,
        "nproc_per_node": per_node,
        "bf16": lambda: precision().startswith("bf16"),
        "fp16": lambda: precision().startswith("16"),
        "fp8": lambda: "hybrid" if args.on("fp8") else None,
        "fp8_hybrid": lambda: None,  # these two only pick the format
        "fp8_e4m3": lambda: None,
        "gated_linear_unit": lambda: args.word("activation_func").endswith("glu"),
        "group_query_attention": lambda: args.has("num_query_groups"),
        "untie_embeddings_and_output_weights": lambda: not args.on("share_embeddings_and_output_weights", default=True),
        "use_distributed_optimizer": lambda: "distributed" in args.word("optimizer"),
        "optimizer": lambda: args.word("optimizer", default="adam").replace("mcore_distributed_optim", "adam"),
        "grad_reduce_in_bf16": lambda: "16" in args.word("optim.grad_sync_dtype"),
        "accumulate_allreduce_grads_in_fp32": lambda: True,
        "create_attention_mask_in_dataloader": lambda: not args.on("get_attention_mask_from_fusion", default=True),
        "transformer_impl": lambda: "transformer_engine" if args.on("transformer_engine", "mcore_gpt") else "local",
        "lora_target_modules": lora_targets,
        "qlora": lambda: args.word("peft.peft_scheme") == "qlora",
        "model_name": lambda: file.raw("run.name"),
    }


def _finish(reading: Reading, args: Settings) -> None:
    if "model" not in reading.values:  # a fine-tuning config, whose checkpoint holds the shape
        fill_named_model(reading, args.peek("restore_from_path"))
    scheme = str(args.peek("peft.peft_scheme") or "none").lower()
    if scheme not in ("none", "lora", "qlora"):
        reading.notes.append(f"peft_scheme {scheme[:40]} is priced as training the whole model")
        reading.doubts.append(args.spell("peft.peft_scheme"))
