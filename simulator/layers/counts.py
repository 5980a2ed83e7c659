"""Parameters and FLOPs of the whole model, read off the unsharded operators."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from simulator.layers.hook import NO_HOOK, Hook
from simulator.layers.op import Op
from simulator.layers.stack import PARTS, Part, Stack
from simulator.samples import real_tokens
from simulator.spec import Job, Model


class Counts(NamedTuple):
    """Tied weights count once, and MTP layers not at all."""

    parameters: int  # of the text model
    active_parameters: int  # those that one token meets
    other_parameters: int  # of vision encoders and projectors


def _unsharded(model: Model, job: Job, hook: Hook) -> Iterator[tuple[int, Part, Op]]:
    stack = Stack(model, job, hook)
    shard = stack.unsharded()
    kinds = [(stack.first, 1), (stack.last, 1), *((stack.kinds[k], n) for k, n in Counter(stack.layers).items())]
    for kind, count in kinds:
        for part in kind.parts:
            for op in stack.ops(part, shard):
                yield count, part, op


def count_parameters(model: Model, hook: Hook | None = None) -> Counts:
    text = active = other = 0.0
    bare = model.replace(mtp_layers=0, frozen=False)
    for count, part, op in _unsharded(bare, Job(seq_len=1, global_batch=1), hook or NO_HOOK):
        if op.name == "head" and model.tied_embeddings:
            continue
        if part.encoder is not None and model.encoders[part.encoder].kind != "text":
            other += count * op.parameters
        else:
            text += count * op.parameters
            active_share = model.moe.top_k / model.moe.experts if model.moe and part.routed else 1
            active += count * op.parameters * active_share
    return Counts(round(text), round(active), round(other))


def stored_parameters(model: Model) -> int:
    """Enough to size a cluster. Parts that only a hook defines count as nothing."""
    named = {part for kind in model.layer_pattern for part in kind.split("+")}
    known = {*PARTS, *(layer.name for layer in model.measured_layers)}
    if model.traced:
        known |= {layer.name for layer in model.traced.layers}
    counts = count_parameters(model, Hook(layers={name: lambda _: [] for name in named - known}))
    return counts.parameters + counts.other_parameters


def sequence_flops(model: Model, job: Job, hook: Hook) -> float:
    """Forward and backward FLOPs for one sequence: no recompute, and half of causal attention."""
    return _sequence_flops(model, real_tokens(job), job.lora_rank, job.document_tokens, hook)


@lru_cache(maxsize=256)
def _sequence_flops(model: Model, tokens: int, lora_rank: int, document_tokens: int | None, hook: Hook) -> float:
    job = Job(seq_len=tokens, global_batch=1, lora_rank=lora_rank, document_tokens=document_tokens)
    total = 0.0
    for count, part, op in _unsharded(model, job, hook):
        # A matmul has a weight gradient only for what it trains: nothing, its adapters or all of it.
        trained = op.trainable / op.parameters if op.kernel == "matmul" and op.parameters else 1
        if op.name == "head" and (model.frozen or job.lora_rank):  # an MTP layer borrows it, and lists no weights
            trained = 0
        total += count * op.flops * (2 + trained if part.has_backward else 1)
    return total
