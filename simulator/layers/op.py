"""An operator states its work, its memory and its traffic once. Every view of a step reads them from here."""

from typing import Literal, NamedTuple

Group = Literal["tp", "cp", "ep", "etp"]
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]

Kernel = Literal[
    "matmul", "attention", "scores", "elementwise", "permute", "scan", "loss", "counted", "traced", "measured"
]


class Collective(NamedTuple):
    kind: CollectiveKind
    group: Group
    size_bytes: float  # as nccl-tests counts it: the whole tensor
    overlapped: bool = False  # runs beside its operator's kernel
    calls: int = 1
    copies: int = 1  # of each row in the tensor; a dispatcher that knows this sends one to each destination
    groups: int = 1  # a row's copies go to `top_groups` of this many groups of consecutive ranks
    top_groups: int = 1
    tokens: int = 0  # the rows without their copies, for a dispatcher that sends each as a message


class Op(NamedTuple):
    """One operator, on one rank, for one micro-batch."""

    name: str
    kernel: Kernel = "elementwise"
    flops: float = 0  # forward
    moved_bytes: float = 0  # forward traffic to device memory, were the kernel perfectly fused
    backward_factor: float = 1  # work of the input gradient against the forward
    shape: tuple[int, ...] = ()  # matmul: rows, outputs, inputs, groups; attention: queries, span, heads, width
    parameters: float = 0
    trainable: float = 0  # parameters that get a gradient
    saved_bytes: float = 0  # kept from forward to backward
    temp_bytes: float = 0  # alive only while its backward runs
    forward_comm: tuple[Collective, ...] = ()
    backward_comm: tuple[Collective, ...] = ()
    rerun_by: tuple[str, ...] = ()  # recompute modules that run it again
    dropped_by: tuple[str, ...] = ()  # recompute modules that spare its saved bytes
    fp8: bool = False
    launches: float = 1  # host work, in units of one plain operator
    measured_s: tuple[float, float] = (0, 0)  # forward and backward time of a `measured` kernel
    per_op_kept_bytes: float = 0  # what torchtitan's `per_op` recompute keeps in place of `saved_bytes`
    per_op_kept_share: float = 0  # of its kernel, that `per_op` need not run again
    adapters: tuple[float, ...] = ()  # for each of a matmul's LoRA adapters, its share of the outputs
    pieces: int = 1  # of its rows, in which a matmul runs; each reads the weights, and adds to their gradient
    skipped_in_recompute: bool = False  # full recompute ends before it, as no backward reads its result
    per_op_keeps_traffic: bool = False  # `per_op` keeps what its forward's collectives deliver, and does not rerun them

    @property
    def vocabulary_parameters(self) -> float:
        """Its parameters, if it has a row for each token of the vocabulary. Those are never quantised."""
        return self.parameters if self.name in ("embedding", "head") else 0
