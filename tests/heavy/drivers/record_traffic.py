"""`record_traffic.py FOLDER` logs the collectives and matmuls of a dry run's step, for each NAME.json in it.

A dry run patches torch for good, so each plan gets a forked process. The first rank's log goes to NAME.traffic.
"""

import gc
import importlib
import json
import multiprocessing
import sys
from pathlib import Path

import torch
from torch.distributed.distributed_c10d import ProcessGroup, _resolve_process_group
from torch.utils._pytree import tree_leaves

from planner.frameworks.tracing import fake_device, worker
from planner.frameworks.tracing.tracer import OUTSIDE_BACKWARD, Tracer
from planner.plan import Plan

# A part of the operator's name, and the ledger's word for it.
KINDS = {
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "send": "send_recv",
}
MATMULS = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm")
log = []


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def bytes_of(tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def group_of(func, args, kwargs):
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    if "process_group" in named:
        return ProcessGroup.unbox(named["process_group"])
    group = named["group_name"]
    return _resolve_process_group(group) if isinstance(group, str) else group


def matmul_flops(name, args):
    left, right = tensors_in(args)[1:3] if name.startswith("addmm") else args[:2]
    return 2 * left.numel() * right.shape[-1]


class Recorder(Tracer):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if result is NotImplemented or self._paused:
            return result
        name = func.overloadpacket.__name__
        kinds = [kind for part, kind in KINDS.items() if part in name.replace("_", "")]
        if name in MATMULS:
            self._log(kind="matmul", flops=matmul_flops(name, args))
        elif kinds and "c10d" in func.namespace:
            group = group_of(func, args, kwargs or {})
            sides = (*args, result) if isinstance(result, torch.Tensor) else args
            whole = max(map(tensors_in, sides), key=bytes_of)  # the larger one, as nccl-tests counts it
            self._log(kind=kinds[0], ranks=group.size(), size_bytes=bytes_of(whole), dtype=str(whole[0].dtype))
        return result

    def _log(self, **entry):
        phase = self.phase
        if torch._C._current_graph_task_id() != OUTSIDE_BACKWARD:
            phase = "recompute" if self.modules else "backward"
        log.append({"phase": phase, "module": "/".join(self.modules[-2:]), **entry})


def record(path):
    fake_device.Tracer = Recorder
    worker.STEPS = 1
    worker.trace(Plan.model_validate_json(path.read_bytes()), pipeline_rank=0)
    path.with_suffix(".traffic").write_text(json.dumps([entry for entry in log if entry["phase"] != "set-up"]))


plans = sorted(Path(sys.argv[1]).glob("*.json"))
if any('"transformers' in plan.read_text() for plan in plans):
    for module in ("transformers.models.llama.modeling_llama", "peft"):
        importlib.import_module(module)
if any('"torchtitan' in plan.read_text() for plan in plans):
    importlib.import_module("planner.frameworks.torchtitan.dry_run").installed_release()
gc.freeze()  # or each fork would copy the modules as it collects
for plan in plans:
    process = multiprocessing.get_context("fork").Process(target=record, args=(plan,))
    process.start()
    process.join()
