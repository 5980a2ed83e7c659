"""How a job is split over the devices."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from simulator.spec.record import AnyCase, CommaSeparated, Layers, LayersOrZero, Numeric, Positive, Ranks, Record, Size

Module = Literal["core_attn", "layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "per_op", "shared_experts"]
Counts = Annotated[tuple[LayersOrZero, ...], CommaSeparated]


def _form(value: Any) -> str:
    if isinstance(value, list | tuple) or "," in str(value):
        return "a list"
    return "a word" if str(value).isalpha() else "a count"


Recomputed = Annotated[
    Annotated[LayersOrZero, Tag("a count")]
    | Annotated[Counts, Tag("a list")]
    | Annotated[Literal["all"], AnyCase, Tag("a word")],
    Discriminator(_form),
]
Modules = Annotated[
    tuple[Annotated[Module, AnyCase], ...], CommaSeparated, BeforeValidator(lambda v: () if v == "none" else v)
]


class Strategy(Record):
    tp: Ranks = Field(default=1, description="Tensor-parallel degree")
    pp: Layers = Field(default=1, description="Pipeline ranks")
    dp: Ranks = Field(default=1, description="Data-parallel degree; default: the devices that remain")
    cp: Ranks = Field(default=1, description="Context-parallel degree")
    ep: Ranks = Field(default=1, description="Expert-parallel degree")
    etp: Ranks = Field(default=1, description="Tensor-parallel degree of the experts")
    vpp: Layers = Field(default=1, description="Chunks of the model on each pipeline rank")
    micro_batch: Size = Field(default=1, description="Sequences in a micro-batch")
    schedule: Annotated[str, AnyCase] = Field(
        default="1f1b", description="1f1b, interleaved, gpipe, zb-h1, zbv or dualpipev"
    )
    sequence_parallel: bool = Field(default=True, description="TP also splits norms and residuals; no effect at tp 1")
    cp_mode: Annotated[Literal["ring", "a2a", "all_gather"], AnyCase] = Field(
        default="ring", description="ring, a2a or all_gather"
    )
    zero: Annotated[int, Field(ge=0, le=3), Numeric] = Field(
        default=1, description="Shard 1: the optimizer, 2: gradients too, 3: weights too (FSDP)"
    )
    zero_group: Ranks | None = Field(default=None, description="Ranks that share shards (HSDP); default: dp x cp")
    layers_per_stage: Counts | None = Field(
        default=None, description="Language-model layers of each stage, in model order"
    )
    encoder_layers_per_stage: Counts | None = Field(default=None, description="Sub-model layers of each stage")
    recompute_layers: Recomputed = Field(
        default=0, description="Leading layers of each stage recomputed: N, a list or all"
    )
    recompute_modules: Modules = Field(
        default=(), description="Parts recomputed in the other layers, by Megatron's names"
    )
    activation_offload_share: Annotated[Positive, Field(le=1)] = Field(
        default=1, description="With activation_offload, the share of the saved activations that waits on the host"
    )
    overlap_dp: bool = Field(default=True, description="Gradient and weight traffic overlaps compute")
    overlap_tp: bool = Field(default=False, description="Tensor-parallel traffic overlaps matmuls")
    overlap_ep: bool = Field(default=False, description="Expert traffic overlaps another micro-batch")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.vpp > 1 and "schedule" not in self.model_fields_set:
            self.derive("schedule", "interleaved")
        self.derive("recompute_modules", tuple(sorted(set(self.recompute_modules))))
        return self

    @property
    def stages(self) -> int:
        return self.pp * self.vpp

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp * self.cp

    def recomputed(self, stage_sizes: tuple[int, ...]) -> tuple[int, ...]:
        """How many layers each stage recomputes whole, given all the layers that it holds."""
        wanted = self.recompute_layers
        if wanted == "all":
            return stage_sizes
        return tuple(map(min, stage_sizes, wanted if isinstance(wanted, tuple) else [wanted] * len(stage_sizes)))
