"""One accelerator, as its datasheet and runtime describe it. Rates are decimal, dense and one-way."""

from typing import Annotated, Literal

from pydantic import Field

from simulator.spec.record import AnyCase, CommaSeparated, Gib, NonNegative, Positive, Ranks, Record, Size

Dispatcher = Annotated[Literal["alltoall", "deepep", "hybridep"], AnyCase]
MULTICAST_GENERATIONS = ("hopper", "blackwell")


class Device(Record):
    name: str
    aliases: tuple[str, ...] = ()
    like: str | None = Field(
        default=None, description="The nearest shipped device: it lends missing keys and its constants"
    )
    generation: str = Field(default="unknown", description="Devices of one generation share kernels, and so constants")
    bf16_tflops: Positive = Field(description="Peak 16-bit rate")
    fp8_tflops: NonNegative = Field(default=0, description="0: no fp8")
    fp4_tflops: NonNegative = Field(default=0, description="0: no NVFP4")
    power_share: Annotated[Positive, Field(le=1)] = Field(default=1, description="Power cap over rated power")
    has_bf16: bool = True
    memory_gib: Annotated[Gib, Field(gt=0)] = Field(description="The total that the runtime reports")
    memory_gb_per_s: Positive
    compute_units: Size = 128
    link_gb_per_s: Positive = Field(description="Scale-up rate of one device, all its links together")
    topology: Annotated[Literal["switched", "mesh", "pcie"], AnyCase] = "switched"
    host_gb_per_s: Positive = Field(default=32, description="Rate to host memory")
    gpus_per_node: Ranks = 8
    nvlink_domain: Ranks | None = Field(default=None, description="Devices on one scale-up fabric; default: a node")
    inter_node_gbit_per_gpu: Positive = Field(
        default=200, description="A typical network, used when the cluster names none"
    )
    dispatchers: Annotated[tuple[Dispatcher, ...], CommaSeparated] = Field(
        default=("alltoall",), description="The MoE dispatchers that are known to run on it"
    )

    @property
    def has_multicast(self) -> bool:
        """CUDA multicast, on which Transformer Engine's TP overlap is built, needs an NVSwitch of Hopper or later."""
        return self.generation in MULTICAST_GENERATIONS and self.topology == "switched"
