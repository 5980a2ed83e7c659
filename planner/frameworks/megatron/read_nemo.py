"""NeMo 1's Hydra YAML, read as the Megatron arguments that it stands for."""

from typing import Any

from planner.frameworks.megatron.read_arguments import from_arguments
from planner.inputs.interpolation import resolved
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings

_NAMES = {
    "seq_length": "data.seq_length encoder_seq_length",
    "vocab_size": "override_vocab_size vocab_size",
    "add_bias_linear": "bias",
    "add_qkv_bias": "qkv_bias",
    "recompute_granularity": "activations_checkpoint_granularity",
    "recompute_method": "activations_checkpoint_method",
    "recompute_num_layers": "activations_checkpoint_num_layers",
    "tp_comm_overlap": "ub_tp_comm_overlap",
    "use_flash_attn": "use_flash_attention",
    "overlap_grad_reduce": "optim.overlap_grad_sync",
    "overlap_param_gather": "optim.overlap_param_sync",
    "lora_r": "peft.lora_tuning.adapter_dim",
}


def read(source: Source) -> Reading | None:
    if source.keys_at() >= {"training"} and "model" in source.keys_at("training"):  # the launcher's own overrides
        data = source.data["training"]
    else:
        data = source.data if source.keys_at("model") else {}
    if not data or not isinstance(data.get("model"), dict):
        return None
    if not data["model"].keys() & {"encoder_seq_length", "mcore_gpt", "micro_batch_size", "global_batch_size"}:
        return None
    if data["model"].keys() & {"layers", "hidden"}:
        return None
    file = Settings(resolved(data))
    model = file.section("model")
    args = model.renamed(_NAMES)

    def precision() -> str:
        return file.word("trainer.precision", "model.precision")

    rules: dict[str, Any] = {
        "world_size": lambda: (
            (
                file.count("trainer.devices", least=-1) not in (None, -1)
                and file.need("trainer.devices") * file.count("trainer.num_nodes", default=1)
            )
            or None
        ),
        "nproc_per_node": lambda: max(file.count("trainer.devices", default=0, least=-1), 0) or None,
        "bf16": lambda: precision().startswith("bf16"),
        "fp16": lambda: precision().startswith("16"),
        "fp8": lambda: "hybrid" if model.on("fp8") else None,
        "fp8_hybrid": lambda: None,  # these only pick the format
        "fp8_e4m3": lambda: None,
        "gated_linear_unit": lambda: model.word("activation").endswith("glu"),
        "group_query_attention": lambda: model.has("num_query_groups"),
        "untie_embeddings_and_output_weights": lambda: (
            not model.on("share_embeddings_and_output_weights", default=True)
        ),
        "use_distributed_optimizer": lambda: "distributed" in model.word("optim.name"),
        "grad_reduce_in_bf16": lambda: "16" in model.word("optim.grad_sync_dtype"),
        "accumulate_allreduce_grads_in_fp32": lambda: True,
        "transformer_impl": lambda: "transformer_engine" if model.on("transformer_engine", "mcore_gpt") else "local",
        "use_torch_fsdp2": lambda: model.on("fsdp"),
        "lora_target_modules": lambda: model.word("peft.peft_scheme") == "lora" or None,
        "optimizer": lambda: None,
        "model_name": lambda: file.raw("run.name"),
    }
    spelt = {"world_size": "trainer.devices x num_nodes"}
    return from_arguments(args.with_rules(rules).values, lambda name: spelt.get(name) or args.spell(name))
