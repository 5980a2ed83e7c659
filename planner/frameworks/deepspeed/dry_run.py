"""One rank's step of a Hugging Face model under DeepSpeed's engine, from the config that the planner exports."""

import os
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import deepspeed
import torch

from planner.frameworks.tracing.fake_device import wrap
from planner.frameworks.tracing.tracer import Tracer
from planner.frameworks.transformers import write_deepspeed
from planner.frameworks.transformers.dry_run_model import build, compute_dtype, loss_of
from planner.frameworks.writing.target import Run

TRACED_MICRO_BATCHES = 2  # the second finds gradients already there
TRAINER_PREFETCH_SHARE = 0.9  # both from transformers/integrations/deepspeed.py
TRAINER_PERSISTENT_ROWS = 10


def _config(run: Run) -> dict[str, Any]:
    """The exported config, with each "auto" as Hugging Face's Trainer fills it in."""
    hidden = run.model.hidden
    chosen = {
        "reduce_bucket_size": hidden**2,
        "stage3_prefetch_bucket_size": int(TRAINER_PREFETCH_SHARE * hidden**2),
        "stage3_param_persistence_threshold": TRAINER_PERSISTENT_ROWS * hidden,
    }
    config = write_deepspeed.config(run)
    config["zero_optimization"] |= {key: value for key, value in chosen.items() if key in config["zero_optimization"]}
    for precision in ("bf16", "fp16"):
        config[precision]["enabled"] = run.job.precision == precision
    del config["train_batch_size"]
    config["train_micro_batch_size_per_gpu"] = run.strategy.micro_batch
    config["gradient_accumulation_steps"] = min(run.micro_batches, TRACED_MICRO_BATCHES)
    config["gradient_clipping"] = 1.0
    return config


def _leave_out_peers() -> None:
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]  # it compiles C++
    for name in ("stage3", "partitioned_param_coordinator", "partition_parameters"):
        module: Any = sys.modules[f"deepspeed.runtime.zero.{name}"]
        module.assert_ints_same_as_other_ranks = lambda *_: None


def _no_overflow(original: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    original(*args, **kwargs)
    return False


def _act_as_a_gpu() -> None:
    """On a CPU DeepSpeed has no streams. On a GPU it gathers and reduces on its own, and each has a pool of memory."""
    accelerator = type(deepspeed.get_accelerator())
    accelerator.is_synchronized_device = lambda _: False
    accelerator.is_fp16_supported = lambda _: True
    accelerator.use_host_timers = lambda _: True
    accelerator.Stream = staticmethod(torch.cpu.Stream)
    accelerator.Event = staticmethod(torch.cpu.Event)
    accelerator.stream = staticmethod(torch.cpu.stream)
    accelerator.current_stream = staticmethod(torch.cpu.current_stream)
    default_stream = torch.cpu.current_stream()
    accelerator.default_stream = lambda *_: default_stream
    torch.cpu.Stream.synchronize = lambda _: None
    torch.Tensor.record_stream = lambda *_: None
    for name in ("stage_1_and_2:DeepSpeedZeroOptimizer", "stage3:DeepSpeedZeroOptimizer_Stage3"):
        wrap(resolve_name(f"deepspeed.runtime.zero.{name}"), "has_overflow", _no_overflow)


def prepare(run: Run, tracer: Tracer) -> Callable[[], None]:
    os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE=str(run.strategy.gpus))
    _leave_out_peers()
    _act_as_a_gpu()
    config = _config(run)
    model, _ = build(run, tracer, compute_dtype(run.job))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, **{"fused" if run.job.fused_optimizer else "foreach": True})
    del trained
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if run.job.meta_device_init:
        tracer.forget_set_up()

    def step() -> None:
        for _ in range(config["gradient_accumulation_steps"]):
            tracer.phase = "forward"
            engine.backward(loss_of(engine, run))
            tracer.phase = "optimizer"
            engine.step()

    return step
