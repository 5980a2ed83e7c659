"""What data parallelism allocates as a step goes by, beside the operators' own tensors.

PyTorch's FSDP and DeepSpeed gather a layer's weights before it runs, and reduce its gradients while the next one does.
What is alive therefore depends on where the step is: at the loss, in a layer's backward, or at the embedding. Each of
those becomes workspace of that layer kind, so a rank's memory stays linear in its layer counts.

The terms were read from their source, and are checked against dry runs in tests/heavy/test_ledger_against_dry_runs.py.
"""

from simulator.cost.state import offloads_shards
from simulator.cost.transients.base import Rank, Transients
from simulator.cost.transients.deepspeed import DeepSpeed
from simulator.cost.transients.pytorch import Fsdp, Pipelined, Unsharded

__all__ = ["Rank", "transients"]


def transients(rank: Rank) -> Transients:
    framework = rank.shard.framework
    replicas = rank.replicas
    kind = Transients
    if framework.data_parallel == "deepspeed":
        kind = DeepSpeed
    elif framework.data_parallel == "pytorch" and replicas.pp > 1:
        kind = Pipelined
    elif framework.data_parallel == "pytorch":
        is_alone = framework.hugging_face and rank.copies == 1 and not offloads_shards(rank.shard.job)
        is_unsharded = replicas.zero < 2 or is_alone
        kind = Unsharded if is_unsharded else Fsdp
    return kind(rank)
