"""Runs the Trainer of torchtitan 0.2.2 on CPU ranks, from an exported TOML config.

The config names `your_model`, which is registered here as its Llama 3 or Qwen3 with the plan's sizes.
"""

import dataclasses
import os
from functools import partial
from pathlib import Path
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import cpu_ranks
import stand_ins
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

stand_ins.replace("datasets", "torchdata", "wandb", "torch.utils.tensorboard")

import torchdata.stateful_dataloader  # noqa: E402
import torchtitan.tools.utils  # noqa: E402

torchdata.stateful_dataloader.StatefulDataLoader = type("StatefulDataLoader", (), {})
torchtitan.tools.utils.device_type = "cpu"
torchtitan.tools.utils.device_module = mock.MagicMock()

from torchtitan import train as titan  # noqa: E402
from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.distributed import parallel_dims  # noqa: E402
from torchtitan.models.moe import utils as moe_utils  # noqa: E402
from torchtitan.protocols import train_spec  # noqa: E402

FAMILIES = {name: train_spec.get_train_spec(name) for name in ("llama3", "qwen3")}


def family_and_shape(model):
    sizes = {"dim": model["hidden"], "n_layers": model["layers"], "vocab_size": model["vocab"]}
    sizes |= {"n_heads": model["heads"], "n_kv_heads": model["kv_heads"]}
    if "moe" not in model:
        return FAMILIES["llama3"], dataclasses.replace(FAMILIES["llama3"].model_args["debugmodel"], **sizes)
    moe, stock = model["moe"], FAMILIES["qwen3"].model_args["debugmodel_moe"]
    experts = dataclasses.replace(stock.moe_args, num_experts=moe["experts"], top_k=moe["top_k"], use_grouped_mm=False)
    sizes |= {"head_dim": model["head_dim"], "moe_inter_dim": moe["expert_ffn_hidden"], "moe_args": experts}
    return FAMILIES["qwen3"], dataclasses.replace(stock, **sizes)


def batches(tokens, dp_world_size, dp_rank, job_config, **_):
    for batch in tokens.split(job_config.training.global_batch_size):
        for own in batch.chunk(dp_world_size)[dp_rank].split(job_config.training.local_batch_size):
            yield {"input": own[:, :-1].contiguous()}, own[:, 1:].contiguous()


@torch.no_grad()
def load_the_same_weights(trainer, family):
    torch.manual_seed(0)
    whole = dict(family.model_cls(trainer.model_args).named_parameters())
    for name, tensor in whole.items():
        tensor.normal_(1 if "norm" in name else 0, 0.15)
    for part in trainer.model_parts:
        for name, tensor in part.named_parameters():
            source = whole[name.replace("_checkpoint_wrapped_module.", "")].detach()
            if isinstance(tensor, DTensor):
                source = distribute_tensor(source, tensor.device_mesh, tensor.placements, src_data_rank=None)
            tensor.copy_(source)


def train(request):
    answer = {"losses": [], "gradient_norms": []}

    def log(step, loss, largest_loss, gradient_norm, **_):
        answer["losses"].append(loss)
        answer["gradient_norms"].append(gradient_norm)

    family, shape = family_and_shape(request["model"])
    own = dataclasses.replace(
        family,
        model_args={"your_flavor": shape},
        build_tokenizer_fn=None,
        build_dataloader_fn=partial(batches, torch.load(request["weights"])["tokens"]),
        build_metrics_processor_fn=lambda *_: mock.MagicMock(log=log, device_memory_monitor=monitor()),
    )
    train_spec.register_train_spec("your_model", own)
    path = Path(f"job_{torch.distributed.get_rank()}.toml")
    path.write_text(request["toml"])
    options = f"--training.steps {request['steps']} --optimizer.lr 3e-3 --lr_scheduler.warmup_steps 0"
    trainer = titan.Trainer(ConfigManager().parse_args(["--job.config_file", str(path), *options.split()]))
    load_the_same_weights(trainer, family)
    trainer.train()
    return answer | {"layers": sum(len(part.layers) for part in trainer.model_parts)}


def divide_after_the_sum(module, factor, inner=FSDPModule.set_gradient_divide_factor):
    """gloo cannot scale gradients as it reduces them."""
    inner(module, factor)
    module.set_force_sum_reduction_for_comms(True)


def monitor():
    peak = mock.Mock(max_reserved_gib=0.0, max_reserved_pct=0.0)
    return mock.Mock(device_name="H100", get_peak_stats=lambda: peak)


FSDPModule.set_gradient_divide_factor = divide_after_the_sum
parallel_dims.device_type = "cpu"
titan.dist_utils.init_distributed = lambda *_, **__: torch.distributed.get_world_size()
titan.dist_utils.set_pg_timeouts = titan.dist_utils.set_determinism = lambda *_, **__: None
titan.utils.get_peak_flops = lambda _: 1.0
torch.histc = lambda experts, bins, **_: torch.bincount(experts, minlength=bins)  # a CPU has it only for floats
moe_utils.generate_permute_indices = partial(moe_utils.generate_permute_indices, use_cpu=True)
cpu_ranks.serve(train)
