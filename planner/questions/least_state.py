"""A floor under the memory of any strategy, by which advice skips what cannot fit without pricing it."""

from simulator.cost.state import ParameterGroup, held_bytes
from simulator.scenario import Scenario
from simulator.spec import GIB


def least_state_gib(scenario: Scenario, parameters: int) -> float:
    """A GPU's share of the language model's weights and optimizer state, were its `parameters` sharded over all.

    Gradients are left out, since some frameworks keep none between steps.
    """
    job = scenario.job
    share = parameters / scenario.cluster.gpus
    is_frozen = job.lora_rank or scenario.model.frozen
    # Any stage may be the leanest: Megatron's fp8 weights replace the 16-bit ones only below the third.
    groups = [ParameterGroup(share, 0 if is_frozen else share, zero, shards=1, stays_whole=False) for zero in (1, 3)]
    states = [held_bytes(scenario, group) for group in groups]
    return min(held.weight_bytes + held.optimizer_bytes for held in states) / GIB
