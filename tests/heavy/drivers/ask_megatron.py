"""Passes each export on standard input through Megatron's own parser and validators, and prints what it made of it.

There is no GPU and no Transformer Engine here, so their presence is pretended.
"""

import argparse
import contextlib
import io
import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

from without_gpu import pretend_transformer_engine


def built_stages(args, config):
    """The layers of each stage, in model order."""
    from megatron.core import parallel_state
    from megatron.core.models.hybrid.hybrid_layer_allocation import parse_hybrid_pattern
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    if args.hybrid_layer_pattern:
        return [len(stage) for stage in parse_hybrid_pattern(args.hybrid_layer_pattern).main_pattern.split("|")]
    chunks, stages = config.virtual_pipeline_model_parallel_size, []
    parallel_state.set_virtual_pipeline_model_parallel_world_size(chunks)
    for chunk in range(chunks) if chunks else [None]:
        for rank in range(config.pipeline_model_parallel_size):
            parallel_state.set_pipeline_model_parallel_rank(rank)
            stages.append(get_num_layers_to_build(config, chunk, rank))
    return stages


def verdict(request):
    from megatron.training import argument_utils, arguments

    env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_DEVICE")}
    env |= request["env"] | {"WORLD_SIZE": str(request["world_size"]), "RANK": "0"}
    major = 10 if request["blackwell"] else 9
    with (
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *request["args"]]),
        mock.patch("torch.cuda.get_device_capability", return_value=(major, 0)),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(major=major, minor=0)),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        args = arguments.validate_args(arguments.parse_args())
        config = argument_utils.core_transformer_config_from_args(args)
        if hasattr(argument_utils, "model_config_from_args"):  # 0.21 moved the optimizer's rules here
            argument_utils.pretrain_cfg_container_from_args(args).validate()
    settings = vars(args) | vars(config)
    settings["activation_func"] = config.activation_func.__name__
    return settings | {"stages": built_stages(args, config)}


def build_the_parser_once():
    """Building it reads Megatron's source, which takes longer than all the checks."""
    from megatron.training import arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser


pretend_transformer_engine()
build_the_parser_once()
for line in sys.stdin:
    try:
        answer = verdict(json.loads(line))
    except (Exception, SystemExit) as error:
        answer = {"error": repr(error)}
    print("verdict:", json.dumps(answer, default=str))
