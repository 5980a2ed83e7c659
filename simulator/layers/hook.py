"""A user's own layers and operator formulas."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from simulator.layers.op import Op
from simulator.layers.shard import Shard


@dataclass(frozen=True)
class Hook:
    """`layers` adds parts that `layer_pattern` can name. `operators` rewrites each operator of that name."""

    name: str = ""
    layers: Mapping[str, Callable[[Shard], list[Op]]] = field(default_factory=dict)
    operators: Mapping[str, Callable[[Op, Shard], Op]] = field(default_factory=dict)
