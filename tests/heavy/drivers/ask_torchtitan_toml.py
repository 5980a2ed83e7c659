"""Parses each TOML file on standard input with torchtitan 0.2.2's own parser, and prints what it made of it."""

import dataclasses
import json
import sys

from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims


def verdict(request):
    config = ConfigManager().parse_args(["--job.config_file", request["path"]])
    degrees = config.parallelism
    ParallelDims(
        dp_replicate=degrees.data_parallel_replicate_degree,
        dp_shard=degrees.data_parallel_shard_degree,
        cp=degrees.context_parallel_degree,
        tp=degrees.tensor_parallel_degree,
        pp=degrees.pipeline_parallel_degree,
        ep=degrees.expert_parallel_degree,
        etp=degrees.expert_tensor_parallel_degree,
        world_size=request["world_size"],
    )
    return dataclasses.asdict(config)


for line in sys.stdin:
    try:
        answer = verdict(json.loads(line))
    except (Exception, SystemExit) as error:
        answer = {"error": repr(error)}
    print("verdict:", json.dumps(answer))
