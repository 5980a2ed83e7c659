"""How many devices there are, and how they are wired."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from simulator.spec.device import Device
from simulator.spec.record import AnyCase, Gib, Positive, Ranks, Record


def _form(device: Any) -> str:
    return "by name" if isinstance(device, str) else "in full"


class Cluster(Record):
    device: Annotated[Annotated[str, Tag("by name")] | Annotated[Device, Tag("in full")], Discriminator(_form)] = Field(
        description="A device's name, or a YAML file that describes one"
    )
    gpus: Ranks = Field(description="Number of devices")
    gpus_per_node: Ranks = Field(description="Devices in one host")
    nvlink_domain: Ranks = Field(description="Devices on one scale-up fabric")
    inter_node_gbit_per_gpu: Positive = Field(description="Network rate of one device, in Gbit/s")
    network: Annotated[Literal["infiniband", "roce", "efa", "slingshot", "tcp"], AnyCase] = Field(
        default="infiniband", description="Between nodes: infiniband, roce, efa, slingshot or tcp"
    )
    pod_gpus: Ranks | None = Field(
        default=None, description="Devices with the network's full bandwidth between them; default: all"
    )
    pod_oversubscription: Annotated[Positive, Field(ge=1, le=1000)] = Field(
        default=1, description="How many times less bandwidth a device has to other pods: 7 for 1:7"
    )
    host_memory_gib: Annotated[Gib, Field(gt=0)] | None = Field(
        default=None, description="Host memory of one node, to check what is offloaded"
    )

    @property
    def device_name(self) -> str:
        return self.device if isinstance(self.device, str) else self.device.name
