"""What the Trainer of transformers 5.27.1 accepts with a config of DeepSpeed 0.20.3."""

from collections.abc import Iterator

from searchspaces.rules.liger import check_liger
from searchspaces.rules.rules import Rules
from searchspaces.rules.trainer import check_sequence_split, check_trainer
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_rest(scenario: Scenario, strategy: Strategy) -> Iterator[str]:
    job = scenario.job
    yield from check_trainer(scenario, strategy)
    if job.master_weights != "fp32":
        yield "ZeRO keeps fp32 master weights"
    if job.base_weights == "fp32" and job.precision != "fp32":
        yield "ZeRO casts frozen weights to 16 bits"
    if strategy.zero == 0 and job.grad_dtype == "fp32" and job.precision != "fp32":
        yield "fp32 gradients need zero 1 or more"
    if strategy.zero == 0 and job.optimizer_offload:
        yield "an offloaded optimizer needs zero 1 or more"
    if strategy.zero < 3 and job.weight_offload:
        yield "offloaded weights need zero 3"


RULES = Rules(
    check_dense=check_sequence_split,
    check_rest=_check_rest,
    check_job=check_liger,
    cp_modes=("a2a", "all_gather", "ring"),
    modules=(),
    overlaps=("dp",),
    degrees=("cp",),
    hybrid_sharding=False,
    recompute="all",
    finest_recompute="all",
)
