"""The training half of a slime job: the policy's step under Megatron. Generation is not priced."""

from collections.abc import Mapping
from typing import Any

from planner.frameworks.megatron.read_arguments import FrontEnd, from_settings
from planner.inputs.named_models import fill_named_model
from planner.inputs.reading import Reading, Unknown
from planner.inputs.refusals import refuse
from planner.inputs.settings import FASTER, Settings, as_flag

_DEFAULTS = {
    "micro_batch_size": 1,
    "actor_num_nodes": 1,
    "actor_num_gpus_per_node": 8,
    "create_attention_mask_in_dataloader": False,
    "moe_token_dispatcher_type": "alltoall",
    "n_samples_per_prompt": 1,
    "num_steps_per_rollout": 1,
}


def read(arguments: Mapping[str, Any]) -> Reading:
    if arguments.get("train_backend", "megatron") != "megatron":
        refuse("slime", arguments)
    args = Settings(arguments, as_flag).with_defaults(_DEFAULTS)
    rules = {
        "use_distributed_optimizer": lambda: True,  # it always sets this
        "bf16": lambda: not args.on("fp16"),
        "world_size": lambda: args.need("actor_num_nodes") * args.need("actor_num_gpus_per_node"),
        "nproc_per_node": lambda: args.need("actor_num_gpus_per_node"),
        "seq_length": lambda: _longest_micro_batch(args),
        "micro_batch_size": lambda: 1 if args.on("use_dynamic_batch_size") else args.need("micro_batch_size"),
        "global_batch_size": lambda: _global_batch(args),
    }
    return from_settings(args.with_rules(rules), FrontEnd("slime", _finish))


def _longest_micro_batch(args: Settings) -> int:
    """A dynamic micro-batch packs samples up to a number of tokens on each context-parallel rank."""
    if args.on("use_dynamic_batch_size"):
        return args.need("max_tokens_per_gpu") * args.count("context_parallel_size", default=1)
    if stated := args.count("seq_length", "rollout_max_context_len"):
        return stated
    if response := args.count("rollout_max_response_len"):
        return response + args.count_or_zero("rollout_max_prompt_len")
    raise Unknown("its samples decide it")


def _global_batch(args: Settings) -> int:
    if stated := args.count("global_batch_size"):
        return stated
    samples = args.need("rollout_batch_size") * args.need("n_samples_per_prompt")
    return max(1, samples // args.need("num_steps_per_rollout"))


def _finish(reading: Reading, args: Settings) -> None:
    if "model" not in reading.values:
        fill_named_model(reading, args.peek("hf_checkpoint"))
    reading.notes.append(
        "of a slime job only the policy's training step is priced, without generation or the reference model, "
        f"and with every sample at the longest length ({FASTER})"
    )
