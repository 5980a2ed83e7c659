"""One rank's step under Hugging Face's Trainer, with DDP or FSDP2."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from planner.frameworks.tracing.tracer import Tracer
from planner.frameworks.transformers.dry_run_model import build, compute_dtype, loss_of
from planner.frameworks.writing.target import Run

TRACED_MICRO_BATCHES = 2  # the second finds gradients already there, and reduces them


def _shard(model: Any, layers: list[Any], run: Run, tracer: Tracer) -> None:
    """A unit for each layer, and the root for the rest. Weights are gathered and gradients reduced in 16 bits."""
    strategy = run.strategy
    shards = strategy.zero_group or strategy.dp
    with tracer.real_tensors():
        mesh = init_device_mesh("cpu", (strategy.dp // shards, shards), mesh_dim_names=("replicate", "shard"))
        if shards == strategy.dp:
            mesh = mesh["shard"]
    policy = MixedPrecisionPolicy(param_dtype=compute_dtype(run.job), reduce_dtype=compute_dtype(run.job))
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=strategy.zero == 3)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def prepare(run: Run, tracer: Tracer) -> Callable[[], None]:
    job = run.job
    has_master = job.master_weights != "none"
    dtype = torch.float32 if has_master and not job.lora_rank else compute_dtype(job)
    model, layers = build(run, tracer, dtype)
    is_sharded = run.strategy.zero > 0 and run.strategy.dp > 1
    if is_sharded:
        _shard(model, layers, run, tracer)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not is_sharded and run.strategy.dp > 1:
        # DDP's reducer reads real data. All that it allocates is its buckets: a second copy of the gradients.
        model.gradient_buckets = [torch.empty_like(parameter) for parameter in trained]
        tracer.stand_ins.add("DDP's buckets")
    optimizer = torch.optim.AdamW(trained, **{"fused" if job.fused_optimizer else "foreach": True})
    tracer.forget_set_up()
    micro_batches = min(run.micro_batches, TRACED_MICRO_BATCHES)
    mixes_precision = has_master and job.precision != "fp32"

    def step() -> None:
        tracer.phase = "forward"
        for index in range(micro_batches):
            if is_sharded:
                model.set_requires_gradient_sync(job.sync_each_batch or index == micro_batches - 1)
            with torch.autocast("cpu", compute_dtype(job)) if mixes_precision else nullcontext():
                loss = loss_of(model, run)
            loss.backward()
        tracer.phase = "optimizer"
        optimizer.step()
        optimizer.zero_grad()

    return step
