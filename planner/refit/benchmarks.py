"""Published timings of matmuls, attention and collectives, as observations."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from planner import catalog
from planner.evidence.fit import Observation
from planner.evidence.observations import LINKS, collective_s
from simulator.hardware import kernels
from simulator.spec import Cluster, Constants, Device

Row = dict[str, str]
Predict = Callable[[Constants], float]
ROWS_A_GROUP = 48  # a group is one table, device, source and kernel
GROUP_WEIGHT = 3  # its rows share one machine and one method, so they count as only this many
SHORTEST_S = 1e-4  # below this, benchmarks time the launch
SUSTAINED_SOURCES = ("azure", "simumax")  # timed over a long loop; the others are short bursts
MATMUL = (
    "matmul_efficiency",
    "sustained_share",
    "fp8_sustained_share",
    "fp8_share",
    "block_fp8_share",
    "grouped_share",
    "matmul_ramp_depth",
    "idle_tile_weight",
)
ATTENTION = (
    "vendor_attention_efficiency",
    "flash2_efficiency",
    "flash1_efficiency",
    "attention_ramp_tokens",
    "attention_backward_factor",
    "narrow_head_power",
)
KERNEL_NAMES = {"te": "vendor", "cudnn": "vendor", "flash3": "vendor", "flash2": "flash2", "flash1": "flash1"}


def _matmul(device: Device, row: Row) -> Predict | None:
    if row["kind"] == "moe_fwd":  # a whole fused layer, timed without real weights
        return None
    m, n, k, groups = (int(row.get(key, 1)) for key in ("m", "n", "k", "groups"))
    # Block scaling costs training its extra casts and transposes, which these forward kernels do not have.
    recipe, weight_gradient = "tensorwise" if row["dtype"].startswith("fp8") else None, row["kind"].startswith("wgrad")
    shape = (n, k, m, groups) if groups > 1 and weight_gradient else (m, n, k, groups)
    moved = groups * ((1 if recipe else 2) * (m + n) * k + 2 * m * n)
    cast_bytes = 3 * m * k if recipe and row["source"].startswith("aic") else 0  # these include the cast

    def predict(constants: Constants) -> float:
        rate = kernels.matmul_rate(device, constants, recipe) * (constants.grouped_share if groups > 1 else 1)
        if row["source"] in SUSTAINED_SOURCES:
            rate *= kernels.sustained_share(device, constants, fp8=bool(recipe))
        return kernels.matmul_s(device, constants, shape, rate, moved) + cast_bytes / kernels.memory_rate(
            device, constants
        )

    return predict


def _attention(device: Device, row: Row) -> Predict | None:
    if row["kernel"] not in KERNEL_NAMES or row["causal"] != "1":
        return None
    batch, seq, heads, width, v_width = (int(row[key]) for key in ("batch", "seq", "heads", "head_dim", "v_head_dim"))
    flops, direction = batch * seq**2 * heads * (width + v_width), row["direction"]

    def predict(constants: Constants) -> float:
        passes = ("fwd" in direction) + ("bwd" in direction) * constants.attention_backward_factor
        return passes * flops / kernels.attention_rate(device, constants, KERNEL_NAMES[row["kernel"]], seq, width)

    return predict


def _collective(device: Device, row: Row) -> Predict | None:
    ranks = int(row["ranks"])
    if row["nodes"] != "1" or device.topology == "pcie":  # such rows describe one cluster's wiring
        return None
    wiring = {
        "gpus_per_node": device.gpus_per_node,
        "nvlink_domain": device.gpus_per_node,
        "inter_node_gbit_per_gpu": 1,
    }
    cluster = Cluster.parse({"device": device, "gpus": ranks, **wiring})
    return partial(collective_s, cluster, device, row["op"], ranks, 1, float(row["bytes"]))


def _norm(device: Device, row: Row) -> Predict | None:
    moved = int(row["rows"]) * int(row["width"]) * (4 if row["direction"] == "fwd" else 8)
    return (lambda constants: moved / kernels.memory_rate(device, constants)) if row["kernel"] == "cudnn" else None


TABLES = {
    "gemm": (_matmul, MATMUL),
    "grouped_gemm": (_matmul, MATMUL),
    "attention": (_attention, ATTENTION),
    "collectives": (_collective, LINKS),
    "norm": (_norm, ("memory_efficiency",)),
}


def benchmark_observations(folder: Path) -> Iterator[Observation]:
    for table, (model, informs) in TABLES.items():
        groups: dict[tuple[str, ...], list[tuple[Predict, float]]] = {}
        with (folder / f"{table}.csv").open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                device, time_s = catalog.device(row["device"]), float(row["time_us"]) * 1e-6
                if time_s >= SHORTEST_S and (predict := model(device, row)):
                    key = device.name, row["source"], row.get("dtype", ""), row.get("kernel", "")
                    groups.setdefault(key, []).append((predict, time_s))
        for (name, *_), rows in groups.items():
            sample = rows[:: -(-len(rows) // ROWS_A_GROUP)]
            scopes = ("shared", f"generation {catalog.device(name).generation}", f"device {name}")
            for predict, time_s in sample:
                yield Observation(
                    predict, time_s, Constants(), scopes, informs, 0.08, min(1, GROUP_WEIGHT / len(sample))
                )
