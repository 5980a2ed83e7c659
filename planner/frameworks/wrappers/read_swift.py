"""ms-swift's `megatron sft` and `megatron pt`. Defaults are those of ms-swift 4.6.0."""

from collections.abc import Mapping
from typing import Any

from planner.frameworks.megatron.read_arguments import FrontEnd, from_settings
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading
from planner.inputs.refusals import refuse
from planner.inputs.settings import FASTER, Settings

_NAMES = {"seq_length": "packing_length max_length seq_length", "lora_r": "lora_rank"}
_DEFAULTS = {
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "use_distributed_optimizer": True,
    "expert_tensor_parallel_size": 1,
    "recompute_granularity": "selective",
    "cross_entropy_loss_fusion": True,
    "create_attention_mask_in_dataloader": False,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "mtp_num_layers": 0,  # even if the model's config has some
    "lora_r": 8,
    "lora_dropout": 0.05,
}
# With any of these, it trains adapters whatever `tuner_type` says.
_LOADED_ADAPTERS = ("adapters", "mcore_adapter", "adapter_load")


def read(arguments: Mapping[str, Any]) -> Reading:
    if str(arguments.get("program")).removesuffix(".py").endswith("rlhf") or arguments.get("rlhf_type"):
        refuse("ms-swift", arguments)
    args = Settings(arguments, "--{}".format).renamed(_NAMES).with_defaults(_DEFAULTS)

    def is_fp16() -> bool:
        return args.on("fp16") or args.word("torch_dtype") == "float16"

    def targets() -> Any:
        if args.word("tuner_type", "train_type").startswith("lora") or args.uses(*_LOADED_ADAPTERS):
            return args.raw("target_modules") or "all-linear"
        return None

    rules = {"fp16": is_fp16, "bf16": lambda: not is_fp16(), "lora_target_modules": targets}
    return from_settings(args.with_rules(rules), FrontEnd("swift-megatron", _finish))


def _finish(reading: Reading, args: Settings) -> None:
    if "model" not in reading.values:
        name = next(filter(None, map(args.peek, ("model", "mcore_model", "load"))), None)
        fill_named_model(reading, name)
    if not args.uses("packing"):
        reading.notes.append(f"without --packing, each sample is priced at the whole of --max_length ({FASTER})")
