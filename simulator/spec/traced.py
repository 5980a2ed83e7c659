"""A model that is known only from a trace of transformers' own code for it."""

from pydantic import Field

from simulator.spec.record import NonNegative, Positive, Record, Size, SizeOrZero

MOST_ENTRIES = 256  # of one list here


class TracedMatrix(Record):
    """A linear layer, or the grouped matmul of routed experts."""

    name: str
    inputs: Size
    outputs: Size
    bias: bool = False
    experts: Size = 1
    rows_per_token: Positive = 1
    saves_input: bool = Field(default=False, description="Nothing before it in the layer keeps the same tensor")


class TracedAttention(Record):
    """One call of a fused attention kernel."""

    heads: Size
    kv_heads: Size
    qk_dim: Size
    v_dim: Size
    window: SizeOrZero = 0


class PerSequence(Record):
    """An amount for a sequence of n tokens: per_token * n + per_pair * n^2."""

    per_token: NonNegative = 0
    per_pair: NonNegative = 0

    def at(self, seq_len: int) -> float:
        return self.per_token * seq_len + self.per_pair * seq_len**2


class TracedLayer(Record):
    """`layer_pattern` names it. The keys after `attention` are for all the rest of its forward."""

    name: str
    matrices: tuple[TracedMatrix, ...] = Field(default=(), max_length=MOST_ENTRIES)
    attention: tuple[TracedAttention, ...] = Field(default=(), max_length=MOST_ENTRIES)
    parameters: NonNegative = 0
    launches: NonNegative = Field(default=0, description="Its kernels")
    flops: PerSequence = PerSequence()
    moved_bytes: PerSequence = PerSequence()
    saved_bytes: PerSequence = PerSequence()
    frozen_saved_bytes: PerSequence = Field(default=PerSequence(), description="When its own weights are not trained")


class Traced(Record):
    model_type: str
    transformers: str = Field(description="The release that was traced")
    layers: tuple[TracedLayer, ...] = Field(max_length=MOST_ENTRIES)
    outer_parameters: NonNegative = Field(default=0, description="Outside the layers, the embedding and the head")
