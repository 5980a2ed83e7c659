"""What is trained in a step, and with which kernels. The search changes none of this."""

from typing import Annotated, Literal

from pydantic import Field

from simulator.spec.record import AnyCase, Record, Size, SizeOrZero


class Job(Record):
    seq_len: Size = Field(description="Tokens in a sequence")
    global_batch: Size = Field(description="Sequences in a step")
    precision: Annotated[Literal["bf16", "fp16", "fp8"], AnyCase] = Field(
        default="bf16", description="bf16, fp16 or fp8"
    )
    fp8_recipe: Annotated[Literal["tensorwise", "blockwise", "mxfp8"], AnyCase] = Field(
        default="tensorwise", description="tensorwise, blockwise or mxfp8"
    )
    attention: Annotated[Literal["flash", "flash1", "unfused"], AnyCase] = Field(
        default="flash", description="flash, flash1 or unfused"
    )
    grad_dtype: Annotated[Literal["fp32", "bf16"], AnyCase] = Field(
        default="fp32", description="fp32, or bf16 for 16 bits"
    )
    fused_cross_entropy: bool = Field(default=True, description="The loss works in place on 16-bit logits")
    moe_routing: Annotated[Literal["dropless", "balanced"], AnyCase] = Field(
        default="dropless", description="dropless, or balanced (forced or padded to capacity)"
    )
    moe_dispatcher: Annotated[Literal["alltoall", "deepep", "hybridep"], AnyCase] = Field(
        default="alltoall", description="alltoall, deepep or hybridep"
    )
    cuda_graphs: bool = Field(default=False, description="Layers are replayed from CUDA graphs")
    compile: bool = Field(default=False, description="Layers go through torch.compile")
    lora_rank: SizeOrZero = Field(default=0, description="Train only adapters of this rank on the layers' matrices")
    optimizer_dtype: Annotated[Literal["fp32", "bf16"], AnyCase] = Field(
        default="fp32", description="Adam's moments: fp32 or bf16"
    )
    optimizer_offload: bool = Field(default=False, description="The optimizer's state and step are on the host")
    activation_offload: bool = Field(default=False, description="Saved activations wait in host memory")
    cross_entropy_chunks: Size = Field(default=1, description="The head and loss run in this many pieces")
