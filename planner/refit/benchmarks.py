"""Published timings of matmuls, attention, collectives and expert dispatch, as observations."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from planner import catalog
from planner.evidence.fit import Observation
from planner.evidence.observations import LINKS, collective_s
from simulator.arithmetic import ceil_div
from simulator.hardware import kernels
from simulator.hardware.network import Network
from simulator.layers.moe import FP8_ROW_SHARE
from simulator.layers.op import Collective
from simulator.layers.shard import FP8, WORD
from simulator.routing import places_reached
from simulator.spec import Cluster, Constants, Device

Row = dict[str, str]
Predict = Callable[[Constants], float]
ROWS_A_GROUP = 24  # a group is one table, device, source and kernel
GROUP_WEIGHT = 6  # its rows share one machine and one method, so they count as only this many
SHORTEST_S = 1e-4  # below this, benchmarks time the launch
SUSTAINED_SOURCES = ("azure", "simumax")  # timed over a long loop; the others are short bursts
MATMUL = (
    "matmul_efficiency",
    "sustained_share",
    "fp8_sustained_share",
    "fp8_share",
    "block_fp8_share",
    "grouped_share",
    "expert_ramp_rows",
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
DISPATCH = (
    *LINKS,
    "all_to_all_share",
    "dispatcher_share",
    "peer_latency_s",
    "proxy_latency_s",
    "proxy_message_s",
)
NOISE = 0.08
NIC_GBIT = 400  # in every published timing of a dispatcher
FEWEST_DISPATCH_UNITS = 8  # with fewer compute units, a dispatcher was starved on purpose
DEEPSEEK_GROUPS = 8
DEEPSEEK_TOP_GROUPS = 4
KERNEL_NAMES = {"te": "vendor", "cudnn": "vendor", "flash3": "vendor", "flash2": "flash2", "flash1": "flash1"}


def _matmul(device: Device, row: Row) -> Predict | None:
    if row["kind"] == "moe_fwd":  # a whole fused layer, timed without real weights
        return None
    rows, outputs, inputs, groups = (int(row.get(key, 1)) for key in ("m", "n", "k", "groups"))
    # Block scaling costs training its extra casts and transposes, which these forward kernels do not have.
    recipe = "tensorwise" if row["dtype"].startswith("fp8") else None
    shape = (rows, outputs, inputs, groups)
    if groups > 1 and row["kind"].startswith("wgrad"):
        shape = (outputs, inputs, rows, groups)
    width = FP8 if recipe else WORD
    moved_bytes = groups * (width * (rows + outputs) * inputs + WORD * rows * outputs)
    includes_cast = recipe and row["source"].startswith("aic")
    cast_bytes = (WORD + FP8) * rows * inputs if includes_cast else 0

    def predict(constants: Constants) -> float:
        rate = kernels.matmul_rate(device, constants, recipe)
        if groups > 1:
            rate *= kernels.grouped_share(constants, rows)
        if row["source"] in SUSTAINED_SOURCES:
            rate *= kernels.sustained_share(device, constants, fp8=bool(recipe))
        cast_s = cast_bytes / kernels.memory_rate(device, constants)
        return cast_s + kernels.matmul_s(device, constants, shape, rate, moved_bytes)

    return predict


def _attention(device: Device, row: Row) -> Predict | None:
    if row["kernel"] not in KERNEL_NAMES or row["causal"] != "1":
        return None
    batch, seq, heads, width, v_width = (int(row[key]) for key in ("batch", "seq", "heads", "head_dim", "v_head_dim"))
    flops = batch * seq**2 * heads * (width + v_width)

    def predict(constants: Constants) -> float:
        forward_s = flops / kernels.attention_rate(device, constants, KERNEL_NAMES[row["kernel"]], seq, width)
        if row["direction"] == "fwd":
            return forward_s
        backward_s = constants.attention_backward_factor * forward_s
        return backward_s if row["direction"] == "bwd" else forward_s + backward_s

    return predict


def _cluster(device: Device, gpus: int, network: str = "infiniband") -> Cluster:
    return Cluster(
        device=device,
        gpus=gpus,
        gpus_per_node=device.gpus_per_node,
        nvlink_domain=device.nvlink_domain or device.gpus_per_node,
        inter_node_gbit_per_gpu=NIC_GBIT,
    ).replace(network=network)


def _collective(device: Device, row: Row) -> Predict | None:
    ranks = int(row["ranks"])
    if row["nodes"] != "1" or device.topology == "pcie":  # such rows describe one cluster's wiring
        return None
    return partial(collective_s, _cluster(device, ranks), device, row["op"], ranks, 1, float(row["bytes"]))


def _norm(device: Device, row: Row) -> Predict | None:
    if row["kernel"] != "cudnn":
        return None
    tensors = 2 if row["direction"] == "fwd" else 4
    moved_bytes = tensors * WORD * int(row["rows"]) * int(row["width"])
    return lambda constants: moved_bytes / kernels.memory_rate(device, constants)


def _dispatched(row: Row) -> Collective:
    tokens, hidden, top_k = (int(row[key]) for key in ("tokens", "hidden", "top_k"))
    size_bytes: float = WORD * tokens * hidden * top_k
    if row["dtype"].startswith("fp8"):
        size_bytes *= FP8_ROW_SHARE
    if row["library"] == "nccl":
        return Collective("all_to_all", "ep", size_bytes)
    fused = Collective("all_to_all", "ep", size_bytes, copies=top_k, tokens=tokens)
    in_one_node = row["one_copy_per"] == "rank"  # where a limit on the nodes is none
    if row["routing"] == "uniform" or in_one_node:
        return fused
    return fused._replace(groups=DEEPSEEK_GROUPS, top_groups=DEEPSEEK_TOP_GROUPS)


def _dispatch(device: Device, row: Row) -> Predict:
    ranks = int(row["ep"])
    cluster = _cluster(device, ranks, "efa" if row["network"].startswith("efa") else "infiniband")
    collective = _dispatched(row)

    def predict(constants: Constants) -> float:
        network = Network(cluster, device, constants)
        return network.transfer_s(collective, network.place(ranks, stride=1))

    return predict


def _dispatch_s(device: Device, row: Row) -> float:
    """Most sources give a bandwidth, which counts one copy for each destination, the sender's own among them."""
    if row["time_us"]:
        return 1e-6 * float(row["time_us"])
    collective = _dispatched(row)
    places = int(row["ep"])
    if row["one_copy_per"] == "node":
        places //= device.gpus_per_node
    copies = places_reached(places, collective.copies, collective.groups, collective.top_groups)
    return copies * collective.size_bytes / collective.copies / (1e9 * float(row["gb_per_s"]))


class Timing(NamedTuple):
    predict: Predict
    time_s: float
    informs: tuple[str, ...]
    device: Device
    group: tuple[str, ...]  # its rows share one machine and one method


KERNEL_TABLES = {
    "gemm": (_matmul, MATMUL),
    "grouped_gemm": (_matmul, MATMUL),
    "attention": (_attention, ATTENTION),
    "collectives": (_collective, LINKS),
    "norm": (_norm, ("memory_efficiency",)),
}


def _rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _kernel_timings(folder: Path) -> Iterator[Timing]:
    for table, (model, informs) in KERNEL_TABLES.items():
        for row in _rows(folder / f"{table}.csv"):
            device = catalog.device(row["device"])
            time_s = 1e-6 * float(row["time_us"])
            if time_s >= SHORTEST_S and (predict := model(device, row)):
                group = (table, device.name, row["source"], row.get("dtype", ""), row.get("kernel", ""))
                yield Timing(predict, time_s, informs, device, group)


def dispatch_timings(path: Path) -> Iterator[Timing]:
    """Of the rows that state their device and routing, and time a tuned kernel alone."""
    for row in _rows(path):
        is_stated = row["device"] in catalog.names("devices") and row["routing"] != "unstated"
        is_starved = row["sms"] and int(row["sms"]) < FEWEST_DISPATCH_UNITS
        if is_stated and not is_starved and row["timed"] != "kernel beside compute":
            device = catalog.device(row["device"])
            group = ("dispatch", device.name, row["library"], row["network"])
            yield Timing(_dispatch(device, row), _dispatch_s(device, row), DISPATCH, device, group)


def benchmark_observations(data: Path) -> Iterator[Observation]:
    timings = list(_kernel_timings(data / "kernels"))
    dispatch_table = data / "reference" / "tables" / "dispatch.csv"
    if dispatch_table.exists():
        timings += dispatch_timings(dispatch_table)
    groups: dict[tuple[str, ...], list[Timing]] = {}
    for timing in timings:
        groups.setdefault(timing.group, []).append(timing)
    for members in groups.values():
        sample = members[:: ceil_div(len(members), ROWS_A_GROUP)]
        weight = min(1, GROUP_WEIGHT / len(sample))
        for timing in sample:
            scopes = ("shared", f"generation {timing.device.generation}", f"device {timing.device.name}")
            yield Observation(timing.predict, timing.time_s, Constants(), scopes, timing.informs, NOISE, weight)
