"""Parses each config on standard input with DeepSpeed's own parser, and prints what it made of it."""

import json
import sys
from unittest import mock

from deepspeed import comm
from deepspeed.module_inject.auto_ep_config import parse_autoep_config, validate_autoep_config
from deepspeed.runtime.config import DeepSpeedConfig


def verdict(request):
    world = request["world_size"]
    # As in deepspeed.initialize, the parser sees all ranks, and not yet the groups of tensor parallelism.
    with (
        mock.patch.object(comm, "get_rank", return_value=0),
        mock.patch.object(comm, "get_world_size", return_value=world),
    ):
        config = DeepSpeedConfig(request["config"])
    tp, zero = max(1, config.tensor_parallel_config.autotp_size), config.zero_config
    experts = parse_autoep_config(request["config"].get("expert_parallel", {}))
    validate_autoep_config(experts, world, 1, tp, 1, zero_stage=zero.stage)
    return {
        "tp": tp,
        "ep": experts.autoep_size,
        "zero": int(zero.stage),
        "overlap_dp": zero.overlap_comm,
        "micro_batch": config.train_micro_batch_size_per_gpu,
        "global_batch": config.train_micro_batch_size_per_gpu * config.gradient_accumulation_steps * world // tp,
        "precision": "bf16" if config.bfloat16_config.enabled else "fp16" if config.float16_config.enabled else "fp32",
        "grad_dtype": "fp32" if config.grad_accum_dtype == "fp32" else "bf16",
        "optimizer_offload": zero.offload_optimizer is not None,
    }


for line in sys.stdin:
    try:
        answer = verdict(json.loads(line))
    except Exception as error:
        answer = {"error": repr(error)}
    print("verdict:", json.dumps(answer))
