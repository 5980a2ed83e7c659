"""One rank's step under whichever release of torchtitan is installed."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.pipelining.schedules import InferenceMode, PipelineStage, _PipelineSchedule

from planner.frameworks.tracing.tracer import Tracer
from planner.frameworks.writing.target import Run
from simulator.spec.framework import release_of

TRACED_MICRO_BATCHES = 2  # without a pipeline: the second finds gradients already there
# torchtitan imports these for data, logging and GPU kernels. A step needs none, so they need not be installed.
UNUSED_PACKAGES = ("attn_gym", "datasets", "grain", "PIL", "pyarrow", "renderers", "torchdata", "wandb")


class _Anything(type(Stateful)):  # type: ignore[misc]
    """A class that can be subclassed beside a protocol, subscripted, and asked for any attribute."""

    def __getattr__(cls, name: str) -> "_Anything":
        if name.startswith("_"):
            raise AttributeError(name)
        return placeholder(name)

    def __getitem__(cls, _: Any) -> "_Anything":
        return cls


def placeholder(name: str) -> _Anything:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything(name, (), {"__init__": lambda *_, **__: None})


class _UnusedPackages(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in UNUSED_PACKAGES or name == "torch.utils.tensorboard":
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = placeholder


def stage_without_peers(*args: Any, **kwargs: Any) -> Any:
    """No neighbour is there to send the shapes of its tensors, so they must be among the arguments."""
    stage = PipelineStage(*args, **kwargs)
    stage._inference_mode = InferenceMode.STATIC
    return stage


def _route_evenly(run: Run, tracer: Tracer) -> None:
    """Expert parallelism reads how many tokens go to each rank from a tensor, and a fake one has no values."""
    strategy = run.strategy
    assert run.model.moe is not None
    tokens = strategy.micro_batch * run.job.seq_len // (strategy.tp * strategy.cp)
    for_each_rank, extra = divmod(tokens * run.model.moe.top_k, strategy.ep)
    counts = [for_each_rank + 1] * extra + [for_each_rank] * (strategy.ep - extra)
    FakeTensor.tolist = lambda _: list(counts)
    tracer.stand_ins.add("a router that loads every rank alike")


@cache
def installed_release() -> ModuleType:
    """The dry run for the torchtitan that is installed, which is imported here."""
    sys.meta_path.insert(0, _UnusedPackages())
    for newer in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):  # 0.4.0 imports them from torch 2.15
        setattr(torch.distributed.pipelining, newer, placeholder(newer))
    import_module("torchtitan.tools.utils").device_type = "cpu"  # type: ignore[attr-defined]
    reads_toml = release_of(metadata.version("torchtitan")) < (0, 3)
    return import_module(f"{__package__}.{'dry_run_toml' if reads_toml else 'dry_run_recipe'}")


def prepare(run: Run, tracer: Tracer) -> Callable[[], None]:
    with tracer.real_tensors():
        release = installed_release()
    _PipelineSchedule._warmup_p2p = lambda *_: None
    if run.strategy.ep > 1:
        _route_evenly(run, tracer)
    tracer.stand_ins.add("flash attention")
    step: Callable[[], None] = release.prepare(run, tracer)
    return step
