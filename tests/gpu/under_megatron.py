"""Trains a plan with Megatron's own `pretrain` and Transformer Engine, from its exported flags, on random tokens."""

import sys
from functools import partial

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, initialize, losses, training
from random_tokens import RandomTokens

from planner.frameworks.megatron.write_flags import flag_list

# What a user's script would add. The rate is so low that a router stays as balanced as it was drawn.
OWN_FLAGS = """--tokenizer-type NullTokenizer --mock-data --num-workers 0 --train-iters 1000 --lr 1e-7
--eval-iters 0 --eval-interval 10000 --log-interval 1 --disable-gloo-process-groups"""
EAGER_STEPS_BEFORE_GRAPHS = 3


def sample_of(run):
    """A rank's part of a sequence. All ranks draw their own, since a broadcast without peers brings nothing."""
    length = run.job.seq_len // run.strategy.cp
    tokens = torch.randint(run.model.vocab, (length + 1,))
    sample = {"tokens": tokens[:-1], "labels": tokens[1:]}
    return sample | {"loss_mask": torch.ones(length), "position_ids": torch.arange(length)}


def forward_step(samples, model, return_schedule_plan=False):
    batch = {key: value.cuda(non_blocking=True) for key, value in next(samples).items()}
    forward = model.build_schedule_plan if return_schedule_plan else model
    output = forward(batch["tokens"], batch["position_ids"], None, labels=batch["labels"], loss_mask=batch["loss_mask"])
    return output, partial(losses.build_loss_func(global_vars.get_run_config()), batch["loss_mask"], model=model)


def command_line(run, own_arguments):
    exported = flag_list(run).data(run)
    words = ["pretrain_gpt.py", *exported["args"], *OWN_FLAGS.split()]
    if "args_by_pipeline_rank" in exported:
        pipeline_rank = torch.distributed.get_rank() * run.strategy.pp // run.strategy.gpus
        words += exported["args_by_pipeline_rank"][pipeline_rank]
    if run.strategy.gpus > 1:
        words.append("--fake-process-group")
    if run.model.moe and run.job.moe_routing == "balanced":
        words.append("--moe-router-force-load-balancing")
    for name, value in own_arguments.items():
        words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def train(run, meter, own_arguments):
    def datasets(*_, vp_stage=None):
        return RandomTokens(run, sample_of), None, None

    def metered_step(*args, step=training.train_step, **kwargs):
        if not meter.has_started:
            meter.start()
        result = step(*args, **kwargs)
        meter.step_ended()
        return result

    if run.job.cuda_graphs:
        meter.warm_up_steps += EAGER_STEPS_BEFORE_GRAPHS
    datasets.is_distributed = True
    training.train_step = metered_step
    initialize._compile_dependencies = lambda: None  # the index builder, for data that is not used here
    sys.argv = command_line(run, own_arguments)
    config = argument_utils.pretrain_cfg_container_from_args(arguments.parse_and_validate_args())
    global_vars.set_run_config(config)
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
