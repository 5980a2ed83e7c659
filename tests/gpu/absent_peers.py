"""Lets one rank of a large job train alone.

torch's fake group gathers copies of the rank's own part, but leaves other results unwritten. These get finite values
here, so that no step is skipped for an overflow, and a router has something to route. Nothing is allocated.
"""

import os

import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore


class Done:
    def wait(self, *_, **__):
        return True

    def is_completed(self):
        return True


@torch.no_grad()
def reduce_scatter(output, input, op=distributed.ReduceOp.SUM, group=None, async_op=False, fake=None):
    own_part = input.view(distributed.get_world_size(group), -1)[distributed.get_rank(group)]
    output.data.view(-1).copy_(own_part)
    return fake(output, input, op, group, async_op)


@torch.no_grad()
def all_to_all(output, input, output_split_sizes=None, input_split_sizes=None, group=None, async_op=False):
    """The rows sent come back, as many times as it takes to fill the output."""
    for rows in output.split(max(1, len(input))):
        rows.copy_(input[: len(rows)])
    return Done() if async_op else None


def send(*_, **__):
    return Done()


@torch.no_grad()
def receive(tensor, *_, **__):
    if tensor.is_floating_point():
        tensor.normal_(std=0.02)
    else:
        tensor.zero_()
    return Done()


def send_and_receive(operations):
    return [operation.op(operation.tensor) for operation in operations]


def replace_collectives():
    """Before a framework is imported, as it may keep the functions under names of its own."""
    fake = distributed.reduce_scatter_tensor
    replacements = {
        "reduce_scatter_tensor": lambda *args, **kwargs: reduce_scatter(*args, **kwargs, fake=fake),
        "all_to_all_single": all_to_all,
        "isend": send,
        "irecv": receive,
        "batch_isend_irecv": send_and_receive,
    }
    for name, function in replacements.items():
        setattr(distributed, name, function)
        setattr(distributed.distributed_c10d, name, function)


def join(rank, world_size):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="0")
    distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
