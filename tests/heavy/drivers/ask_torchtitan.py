"""Loads each recipe file on standard input with torchtitan 0.4.0's own loader, and prints what it made of it.

0.4.0 targets a newer torch than the tests have, and imports packages for data and GPU kernels. Building and validating
a config uses none of them, so whatever is absent is replaced by a stand-in.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import stand_ins
import torch.distributed.pipelining

ABSENT = ("grain", "datasets", "renderers", "wandb", "attn_gym", "PIL", "pyarrow", "torch.utils.tensorboard")


def numerics(config):
    """Under the plan's names. Each has the values found anywhere in the model."""
    from torchtitan.models.common.aux_loss import AuxLoss
    from torchtitan.models.common.moe import TokenChoiceTopKRouter
    from torchtitan.models.common.nn_modules import RMSNorm
    from torchtitan.models.common.rope import RoPE

    def found(kind, read):
        return list({read(own) for _, own, _, _ in config.model.traverse(kind.Config, recurse=True)})

    loss = getattr(config.loss, "loss_fn", config.loss)
    return {
        "rotary_base": found(RoPE, lambda rope: rope.theta),
        "rotary_scaling": found(RoPE, lambda rope: rope.scaling),
        "norm_epsilon": found(RMSNorm, lambda norm: norm.eps),
        "router_score": found(TokenChoiceTopKRouter, lambda router: type(router.score_func).__qualname__),
        "router_normalized": found(TokenChoiceTopKRouter, lambda router: router.route_norm),
        "router_loss_weight": found(AuxLoss, lambda balancing: balancing.coeff),
        "mtp_loss_weight": [loss.mtp_scale] if hasattr(loss, "mtp_scale") else [],
    }


def cp_modes(config):
    from torchtitan.models.common.attention.cp_attention import AllGatherKVFlex, Ulysses

    kernels = [layer.attention.inner_attention for layer in config.model.layers]
    modes = {"all_gather": AllGatherKVFlex.Config, "a2a": Ulysses.Config}
    return [mode for mode, kind in modes.items() if all(isinstance(kernel, kind) for kernel in kernels)]


def verdict(request):
    from torchtitan.config import ConfigLoader
    from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext

    path = Path(request["path"])
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        config = ConfigLoader().load(["--module", path.stem, "--config", request.get("config", "plan")])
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
        "steps": training.steps,
        "log_freq": config.metrics.log_freq,
        "layers": len(config.model.layers),
        "hidden": config.model.dim,
        "vocab": config.model.vocab_size,
        "stages": config.parallelism.pipeline_parallel_module_fqns_per_model_part,
        "micro_batch": training.num_tokens_per_microbatch_per_dp_rank / training.max_context_length,
        "global_batch": training.num_tokens_per_train_step / training.max_context_length,
        "numerics": numerics(config),
        "cp_modes": cp_modes(config),
        "remat": type(config.activation_remat).__name__,
    }


stand_ins.replace(*ABSENT)
for newer in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    setattr(torch.distributed.pipelining, newer, stand_ins.stand_in(newer))
for line in sys.stdin:
    try:
        answer = verdict(json.loads(line))
    except Exception as error:
        answer = {"error": repr(error)}
    print("verdict:", json.dumps(answer))
