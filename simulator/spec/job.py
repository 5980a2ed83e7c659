"""What is trained in a step, and with which kernels. The search changes none of this."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from simulator.spec.record import AnyCase, CommaSeparated, NonNegative, Positive, Record, Size, SizeOrZero

LoraTarget = Literal["q", "k", "v", "o", "gate", "up", "down"]
Trainer = Literal["transformers", "trl", "llama-factory", "axolotl", "ms-swift"]


class Job(Record):
    seq_len: Size = Field(description="Tokens in a sequence")
    global_batch: Size = Field(description="Sequences in a step")
    precision: Annotated[Literal["bf16", "fp16", "fp32", "fp8", "nvfp4"], AnyCase] = Field(
        default="bf16", description="bf16, fp16, fp32, fp8 or nvfp4"
    )
    fp8_recipe: Annotated[Literal["tensorwise", "delayed", "blockwise", "mxfp8"], AnyCase] = Field(
        default="tensorwise", description="tensorwise, delayed, blockwise or mxfp8"
    )
    fp8_attention: bool = Field(default=False, description="The attention kernel also runs in fp8")
    attention: Annotated[Literal["flash", "flash1", "unfused"], AnyCase] = Field(
        default="flash", description="flash, flash1 or unfused"
    )
    attention_kernel: Annotated[Literal["flash2", "flash3", "flash4", "cudnn"], AnyCase] | None = Field(
        default=None,
        description="What `attention: flash` runs: flash2, flash3, flash4 or cudnn; default: the framework's",
    )
    document_tokens: Size | None = Field(
        default=None, description="Token-weighted mean length of packed documents, if attention is masked by document"
    )
    grad_dtype: Annotated[Literal["fp32", "bf16"], AnyCase] = Field(
        default="fp32", description="fp32, or bf16 for 16 bits"
    )
    fused_cross_entropy: bool = Field(default=True, description="The loss is fused; see loss_kernel")
    loss_kernel: Annotated[Literal["best", "native", "linear", "chunked"], AnyCase] = Field(
        default="best",
        description="The fused loss: the framework's best, native (Megatron's default), linear (Liger) or chunked",
    )
    fused_kernels: bool = Field(
        default=False, description="Liger's norm, rotary and activation in Hugging Face modules"
    )
    moe_routing: Annotated[Literal["dropless", "balanced"], AnyCase] = Field(
        default="dropless", description="dropless, or balanced (forced or padded to capacity)"
    )
    moe_dispatcher: Annotated[Literal["alltoall", "deepep", "hybridep"], AnyCase] = Field(
        default="alltoall", description="alltoall, deepep or hybridep"
    )
    fp8_dispatch: bool = Field(default=False, description="DeepEP sends tokens to their experts in fp8")
    expert_load_spread: Annotated[NonNegative, Field(le=10)] | None = Field(
        default=None,
        description="Measured standard deviation of the tokens an expert, over their mean; default: by moe.balancing",
    )
    cuda_graphs: bool = Field(default=False, description="Layers are replayed from CUDA graphs")
    cuda_graph_scope: Annotated[Literal["layers", "step"], AnyCase] = Field(
        default="layers", description="What one graph holds: layers, each without its dropless experts, or the step"
    )
    compile: bool = Field(default=False, description="Layers go through torch.compile")
    lora_rank: SizeOrZero = Field(default=0, description="Train only adapters of this rank on the layers' matrices")
    lora_targets: Annotated[tuple[Annotated[LoraTarget, AnyCase], ...], CommaSeparated] = Field(
        default=get_args(LoraTarget), min_length=1, description="The matrices with adapters: q, k, v, o, gate, up, down"
    )
    base_weights: Annotated[Literal["bf16", "nf4", "int8", "fp32"], AnyCase] = Field(
        default="bf16", description="The frozen weights under LoRA: bf16, nf4 (QLoRA), int8 or fp32"
    )
    optimizer: Annotated[Literal["adam", "adam8bit", "muon"], AnyCase] = Field(
        default="adam", description="adam, adam8bit or muon"
    )
    master_weights: Annotated[Literal["fp32", "remainders", "none"], AnyCase] = Field(
        default="fp32", description="fp32, remainders (Megatron's precision-aware optimizer) or none (pure 16-bit)"
    )
    optimizer_dtype: Annotated[Literal["fp32", "bf16"], AnyCase] = Field(
        default="fp32", description="Adam's moments: fp32 or bf16"
    )
    optimizer_offload: bool = Field(default=False, description="The optimizer's state and step are on the host")
    weight_offload: bool = Field(default=False, description="Sharded weights wait in host memory")
    activation_offload: bool = Field(default=False, description="Saved activations wait in host memory")
    cross_entropy_chunks: Size = Field(default=1, description="The head and loss run in this many pieces")
    expandable_segments: bool | None = Field(
        default=None,
        description="PyTorch's allocator has expandable segments; if not stated, priced as off and exported as on",
    )
    fp8_param_gather: bool = Field(
        default=True, description="With fp8, weights are stored in fp8, and not cached beside the 16-bit ones"
    )
    dataloader_mask: bool = Field(default=False, description="The data loader sends a seq_len x seq_len attention mask")
    meta_device_init: bool = Field(
        default=True, description="Sharded weights are created shard by shard, and never whole on one device"
    )
    immediate_grad_update: bool = Field(
        default=True, description="DeepSpeed's ZeRO-1 frees each 16-bit gradient once it is added to the fp32 one"
    )
    fused_activation: bool | None = Field(
        default=None, description="The gated activation is one kernel; default: as the framework has it"
    )
    fsdp_double_buffer: bool = Field(default=False, description="Megatron FSDP keeps two layers' buffers for good")
    lora_dropout: Annotated[NonNegative, Field(lt=1)] = Field(
        default=0, description="Dropout on the adapters' inputs, which each adapter then saves apart"
    )
    sync_each_batch: bool = Field(
        default=True, description="FSDP reduces gradients after each micro-batch; else they stay whole until the last"
    )
    fused_optimizer: bool = Field(
        default=True, description="Adam is one kernel; PyTorch's foreach Adam needs one more copy of a moment"
    )
    trainer: Annotated[Trainer, AnyCase] = Field(
        default="transformers",
        description="What runs Hugging Face modules: transformers, trl, llama-factory, axolotl or ms-swift",
    )
    objective: Annotated[Literal["sft", "dpo", "pairs"], AnyCase] = Field(
        default="sft",
        description="sft; dpo; or pairs, which has no reference model. A pair counts as two sequences of a batch",
    )
    expert_kernel: Annotated[Literal["grouped", "loop"], AnyCase] = Field(
        default="grouped", description="Experts run as one grouped matmul, or one by one in a Python loop"
    )
    sample_tokens: Size | None = Field(
        default=None, description="Mean tokens in a sample, for the time; memory is for the longest, of seq_len"
    )
    packing: bool = Field(default=False, description="Samples are packed into sequences of seq_len")
    padding: Annotated[Literal["longest", "max_length", "none"], AnyCase] = Field(
        default="longest", description="Unpacked samples are padded to the micro-batch's longest, max_length or none"
    )
    samples: Size | None = Field(default=None, description="Samples, or preference pairs, in the data set")
    epochs: Positive = Field(default=1, description="Passes over the samples")
    max_steps: Size | None = Field(default=None, description="Steps of the whole run, in place of samples and epochs")

    @property
    def is_quantised(self) -> bool:
        """Whether the layers' matmuls run in fp8 or fp4."""
        return self.precision in ("fp8", "nvfp4")

    @property
    def has_layer_graphs(self) -> bool:
        return self.cuda_graphs and self.cuda_graph_scope == "layers"

    @property
    def has_step_graph(self) -> bool:
        return self.cuda_graphs and self.cuda_graph_scope == "step"
