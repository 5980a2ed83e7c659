"""Loads each recipe file on standard input with torchtitan 0.4.0's own loader, and prints what it made of it.

0.4.0 targets a newer torch than the tests have, and imports packages for data and GPU kernels. Building and validating
a config uses none of them, so whatever is absent is replaced by a stand-in.
"""

import importlib.abc
import importlib.machinery
import json
import sys
import types
from pathlib import Path
from unittest import mock

import torch.distributed.pipelining

ABSENT = {"grain", "datasets", "renderers", "wandb", "attn_gym", "PIL", "pyarrow"}


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(name)

    def __getitem__(cls, _):
        return cls


def stand_in(name):
    return Anything(name, (), {"__init__": lambda *_, **__: None})


class AbsentModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(name)


class AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


def verdict(request):
    from torchtitan.config import ConfigLoader
    from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext

    path = Path(request["path"])
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        config = ConfigLoader().load(["--module", path.stem, "--config", "plan"])
    ranks = ParallelismContext.from_config(
        config.parallelism, DistributedTopology(world_size=request["world_size"]), dump_folder=""
    )
    training = config.training
    return {
        "degrees": {
            "dp": ranks.dp_replicate * ranks.dp_shard,
            "tp": ranks.tp,
            "cp": ranks.cp,
            "pp": ranks.pp,
            "ep": ranks.ep,
        },
        "layers": len(config.model.layers),
        "hidden": config.model.dim,
        "vocab": config.model.vocab_size,
        "stages": config.parallelism.pipeline_parallel_module_fqns_per_model_part,
        "micro_batch": training.num_tokens_per_microbatch_per_dp_rank / training.max_context_length,
        "global_batch": training.num_tokens_per_train_step / training.max_context_length,
        "remat": type(config.activation_remat).__name__,
    }


sys.meta_path.append(AbsentPackages())
sys.modules["torch.utils.tensorboard"] = AbsentModule("torch.utils.tensorboard")
for newer in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    setattr(torch.distributed.pipelining, newer, stand_in(newer))
for line in sys.stdin:
    try:
        answer = verdict(json.loads(line))
    except Exception as error:
        answer = {"error": repr(error)}
    print("verdict:", json.dumps(answer))
