"""Runs TRL's own training script on CPU ranks, and reports what the Trainer built and what it learnt.

Usage: train_from_accelerate.py METHOD FLAGS, where METHOD may also be another script.
Accelerate shards only on accelerators, so the ranks pose as GPUs.
"""

import json
import runpy
import sys
from pathlib import Path

sys.path.append(str(Path(sys.prefix, "fine-tuning")))

import accelerate.state
import torch
import transformers
from accelerate.utils import DistributedType

accelerate.state.PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
accelerate.state.PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
transformers.training_args.is_torch_bf16_gpu_available = lambda: True
real_train = transformers.Trainer.train


def train_and_report(trainer, **options):
    real_train(trainer, **options)
    accelerator, model = trainer.accelerator, trainer.model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    mesh = getattr(trained[0], "device_mesh", None)
    engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
    if engine:
        zero = engine.zero_optimization_stage()
    elif trainer.is_fsdp_enabled:
        zero = 3 if accelerator.state.fsdp_plugin.reshard_after_forward else 2
    else:
        zero = 0
    report = {
        "kind": accelerator.distributed_type.name,
        "zero": zero,
        "mesh": mesh and list(mesh.shape),
        "samples_a_step": trainer.get_total_train_batch_size(trainer.args),
        "checkpointing": any(getattr(module, "gradient_checkpointing", False) for module in model.modules()),
        "sync_each_batch": accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False),
        "trained": sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in trained),
        "trained_dtype": str(trained[0].dtype),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }
    if accelerator.is_main_process:
        Path("report.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    sys.exit(0)  # before the script saves the model


transformers.Trainer.train = train_and_report
method = sys.argv.pop(1)
if method.endswith(".py"):
    runpy.run_path(method)
else:
    runpy.run_module(f"trl.scripts.{method}", run_name="__main__")
