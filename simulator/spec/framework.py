"""The physical habits of a training framework. What it accepts is in `searchspaces.rules`."""

import re
from functools import lru_cache
from typing import Literal

from pydantic import Field

from simulator.spec.record import Record


@lru_cache(maxsize=64)  # the rules ask for each layout
def release_of(text: str) -> tuple[int, ...]:
    """The numbers of the last version in a text: (0, 19, 2) for "megatron-core 0.19.2". Empty if it holds none."""
    versions = re.findall(r"\d{1,4}(?:\.\d{1,4}){1,2}", text)
    if not versions:
        return ()
    return tuple(int(number) for number in versions[-1].split("."))


class Framework(Record):
    name: str
    version: str = Field(description="The release whose rules and flags are assumed")
    known: bool = Field(default=True, description="These settings were read from its source")
    attention_kernel: Literal["vendor", "flash2"] = Field(default="flash2", description="What `attention: flash` runs")
    vocab_multiple: int = Field(
        default=1, description="Each TP shard of the vocabulary is padded to a multiple of this"
    )
    sharded_logits: bool = Field(default=True, description="TP splits the logits and the loss")
    hugging_face: bool = Field(
        default=False, description="It runs Hugging Face's modules, as their Trainer sets them up"
    )
    transformer_engine: bool = Field(
        default=False, description="Dense layers' norms are part of the next matmul, and quantised weights are cached"
    )
    data_parallel: Literal["buffers", "pytorch", "deepspeed"] = Field(
        default="buffers",
        description="Whose it is: lasting flat buffers as in Megatron, PyTorch's FSDP or DDP, or ZeRO",
    )
    best_loss: Literal["in_place", "compiled", "native", "linear", "plain"] = Field(
        default="in_place", description="What `loss_kernel: best` runs; plain if it has no fused loss at all"
    )
    plain_loss_saved_bytes: float = Field(default=4, description="Of those below, what waits for the backward")
    plain_loss_bytes: float = Field(default=12, description="Peak bytes a logit when the loss is not fused")
    fused_activation: bool = Field(
        default=False, description="A gated activation is one kernel, and saves no middle tensor"
    )
    fp32_norm_input: bool = Field(default=False, description="An eager norm saves an fp32 copy of its input")
    saves_gathered_input: bool = Field(
        default=False, description="Under SP a matmul saves its input after the all-gather"
    )
    gathers_before_latents: bool = Field(
        default=False, description="Under TP latent attention's whole input is shared, and each rank makes all latents"
    )
    saves_gathered_keys: bool = Field(
        default=False, description="CP's all-gather saves the keys and values of the whole sequence for the backward"
    )
    attends_to_gathered_keys: bool = Field(
        default=False, description="After that all-gather, attention is one flex kernel, and not PyTorch's ring"
    )
    mxfp8_saves_16_bits: bool = Field(
        default=False, description="An MXFP8 linear layer saves its input as it came, and quantises it in the backward"
    )
    separate_projections: bool = Field(
        default=False, description="Queries, keys, values, the gate and the up-projection each have their own matrix"
    )
    combine_saved_bytes: float = Field(
        default=0, description="Bytes that weighting the experts' outputs saves for each of their values"
    )
    combines_gathered_tokens: bool = Field(
        default=False, description="Under SP every rank weights the experts' outputs for all of its group's tokens"
    )
    quantises_experts: bool = Field(default=True, description="`base_weights` also applies to the routed experts")
    shards_by_expert: bool = Field(
        default=False, description="Without EP, FSDP cuts a stack of experts only between them, and pads the rest"
    )
    whole_embedding_gradient: bool = Field(
        default=False, description="Under TP the embedding's backward makes a gradient for the whole vocabulary"
    )
    per_op_policy: Literal["alternate", "regions"] = Field(
        default="alternate", description="`per_op` keeps every other matmul's output, or all but the MLP's first"
    )
    recompute_stops_early: bool = Field(
        default=False, description="Full recompute ends with the last tensor that the backward needs"
    )
    pins_recomputed_inputs: bool = Field(
        default=False,
        description="A reentrant checkpoint is around FSDP1, whose hook for frozen weights holds on to its input",
    )
    batch_major_sp: bool = Field(
        default=False, description="Sequence parallelism splits a tensor's second axis, and collectives its first"
    )
    async_tp_backward: bool = Field(default=False, description="A matmul's backward hides its own TP traffic")
    placeholder_gradients: bool = Field(default=False, description="One 16-bit buffer is cached for each weight shape")
    master_is_weight: bool = Field(
        default=False, description="Under ZeRO-3 fp32 shards are the only copy of the weights"
    )
    one_weight_dtype: bool = Field(
        default=False, description="Frozen weights are stored in the type of the trained ones, and cast as those are"
    )
    reduces_in_fp32: bool = Field(
        default=False, description="FSDP accumulates and reduces whole gradients in fp32, whatever `grad_dtype` is"
    )
    defers_hybrid_all_reduce: bool = Field(
        default=False, description="PyTorch's HSDP all-reduces between its groups only in a step's last backward"
    )
    unsharded_in_pipeline: bool = Field(default=False, description="With PP, ZeRO keeps weights and gradients whole")
    all_reduces_gradients: bool = Field(
        default=False, description="ZeRO-1 all-reduces, where a reduce-scatter would do"
    )
    overlaps_weight_gather: bool = Field(
        default=True, description="Updated weights are gathered behind the next forward, and not within the step"
    )
    splits_pipeline_traffic: bool = Field(
        default=False, description="Without SP, TP ranks each send a slice of a tensor"
    )
    pipeline_stalls_tp: bool = Field(
        default=False, description="While a pipeline crosses nodes, a layer takes a least time that grows with TP"
    )
    userbuffers: bool = Field(
        default=False, description="TP overlap is Transformer Engine's, which wants multicast and is off under MLA"
    )

    @property
    def deepspeed_zero(self) -> bool:
        """ZeRO is DeepSpeed's, which all-reduces below stage 3 and hooks every module at it."""
        return self.data_parallel == "deepspeed"

    @property
    def stacks_experts(self) -> bool:
        """A Hugging Face layer's experts are two tensors, and not linear modules that bitsandbytes could replace."""
        return self.hugging_face and not self.quantises_experts

    def is_before(self, version: str) -> bool:
        """Whether the assumed release is older than one such as "0.21"."""
        return release_of(self.version) < release_of(version)
