"""`estimate --explain`: the arithmetic behind an estimate, as data, as text and as files."""

from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from typing import Any

from planner.files import make_folder, write_data
from planner.plan import Plan
from planner.report import words
from planner.report.terminal import table
from planner.report.words import printable
from planner.scenarios import scenario_of
from simulator.layers.hook import Hook
from simulator.soundness import checked_strategy
from simulator.spec import GIB
from simulator.step.estimate import Step
from simulator.step.explain import Data, Explanation

FILES = ("compute_result.json", "mem_result.json")
MIB = 2**20
_STATIC = ("weight_bytes", "gradient_bytes", "optimizer_bytes")
_AXES = {
    "matmul": ("rows", "outputs", "inputs", "groups"),
    "attention": ("queries", "span", "heads", "width"),
    "scores": ("queries", "keys", "heads", "width"),
}


def explain(plan: Plan, hook: Hook | None = None, stage: int | None = None, op: str | None = None) -> dict[str, Any]:
    """The arithmetic of a plan's estimate as JSON data, for all of it, one stage or one operator."""
    scenario = scenario_of(plan, hook)
    parts = Explanation(Step(scenario, checked_strategy(scenario, plan.chosen)), stage, op)
    narrowed = {"stage": stage, "op": op}
    return {**narrowed, "memory": parts.memory(), "compute": parts.compute(), "recompute": parts.recompute()}


def save_explanation(data: dict[str, Any], folder: str | PathLike[str]) -> None:
    """Write compute_result.json and mem_result.json."""
    folder = make_folder(folder)
    shared = {key: data[key] for key in ("stage", "op", "recompute")}
    for name, part in zip(FILES, ("compute", "memory"), strict=True):
        write_data(folder / name, data[part] | shared)


def explanation_text(data: dict[str, Any]) -> str:
    memory = data["memory"]
    compute = data["compute"]
    kinds = list(zip(memory["layer_kinds"], compute["layer_kinds"], strict=True))
    if data["op"] is not None:
        return "\n\n".join(block for pair in kinds for block in _operator(data, *pair))
    blocks = [_ranks(memory), _stage_memory(memory), _step_time(compute), _stage_times(compute)]
    return "\n\n".join([*blocks, *(_kind(*pair) for pair in kinds), _recompute(data["recompute"])])


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.2f}"


def _mib(size_bytes: float) -> str:
    return f"{size_bytes / MIB:,.1f}" if size_bytes else "-"


def _ms(time_s: float) -> str:
    return f"{1e3 * time_s:,.3f}" if time_s else "-"


def _label(kind: Data) -> str:
    return printable(kind["kind"]) + (f" [recompute {', '.join(kind['recompute'])}]" if kind["recompute"] else "")


def _merged(name: str, items: list[Data], cells: Callable[[Data], Sequence[str]]) -> list[Sequence[str]]:
    """Rows numbered by `name`. Neighbours that read the same share one."""
    groups: list[tuple[list[int], Sequence[str]]] = []
    for item in items:
        if groups and groups[-1][1] == cells(item):
            groups[-1][0].append(item[name])
        else:
            groups.append(([item[name]], cells(item)))
    return [(f"{ids[0]}-{ids[-1]}" if ids[1:] else str(ids[0]), *row) for ids, row in groups]


def _ranks(memory: Data) -> str:
    columns = {
        "weights": "weight",
        "+ grads": "gradient",
        "+ optimizer": "optimizer",
        "+ buffers": "buffer",
        "= static": "static",
        "+ saved": "saved",
        "+ workspace": "workspace",
        "= allocated": "allocated",
    }

    def cells(rank: Data) -> list[str]:
        beyond = _gib(rank["fragmentation_bytes"] + rank["runtime_bytes"])
        return [*(_gib(rank[f"{key}_bytes"]) for key in columns.values()), beyond, _gib(rank["needed_bytes"])]

    rows = [("rank", *columns, "+ runtime", "= needed"), *_merged("rank", memory["ranks"], cells)]
    notes = ["Runtime is fragmentation, the device context and communicators."]
    if late := [str(rank["rank"]) for rank in memory["ranks"] if rank["peak_in"] == "optimizer"]:
        notes.append(f"The peak is in the optimizer step on rank {', '.join(late)}.")
    title = f"Memory of each pipeline rank at its peak, in GiB of {_gib(memory['capacity_bytes'])}"
    return f"{title}\n{table(rows)}\n  {' '.join(notes)}"


def _stage_memory(memory: Data) -> str:
    def cells(stage: Data) -> list[str]:
        static = sum(stage[key] for key in _STATIC)
        each = stage["saved_bytes"]
        count = stage["in_flight"]
        layers = ", ".join(f"{kind['count']} x {_label(kind)}" for kind in stage["layers"])
        sizes = _gib(static), _gib(each), str(count), _gib(each * count), _gib(stage["workspace_bytes"])
        return [str(stage["rank"]), *sizes, layers]

    header = ("stage", "rank", "static", "a micro-batch", "x in flight", "= saved", "workspace", "layers")
    rows = [header, *_merged("stage", memory["stages"], cells)]
    return f"Memory of each stage at its rank's peak, in GiB\n{table(rows, left=(0, 7))}"


def _step_time(compute: Data) -> str:
    step, pipeline, tail, rest = (
        words.seconds(compute[f"{key}_s"]) for key in ("step_time", "pipeline", "tail", "overhead")
    )
    causes = sorted(compute["time_by_cause_s"].items(), key=lambda item: -item[1])
    rows = [(words.CAUSES[name], f"{1e3 * s:,.1f} ms", f"{s / compute['step_time_s']:.1%}") for name, s in causes]
    overhead = "overhead and waiting for data" if "data" in compute["time_by_cause_s"] else "overhead"
    return (
        f"Step time: {step} = {pipeline} for {compute['micro_batches']:,} micro-batches "
        f"+ {tail} of sync and optimizer + {rest} of {overhead}\n{table(rows)}"
    )


def _stage_times(compute: Data) -> str:
    columns = {"forward": "forward_s", "backward": "backward_s", "weight grads": "weight_s", "send": "send_s"}
    columns = {name: key for name, key in columns.items() if any(stage[key] for stage in compute["stages"])}
    columns["sync and optimizer (once)"] = "tail_s"
    rows = _merged("stage", compute["stages"], lambda stage: [_ms(stage[key]) for key in columns.values()])
    return f"Time of each stage for one micro-batch, in ms\n{table([('stage', *columns), *rows])}"


def _kind(memory: Data, compute: Data) -> str:
    header = ("operator", "params", "static", "saved", "rebuilt", "temp", "forward", "backward", "recompute", "traffic")
    rows: list[Sequence[str]] = [header]
    for index, held in enumerate(memory["operators"]):
        sizes = sum(held[key] for key in _STATIC), held["saved_bytes"], held["rebuilt_bytes"], held["temp_bytes"]
        times = [0.0] * 4
        for op in compute["operators"][index : index + 1]:
            exposed_s = sum(transfer["exposed_s"] for transfer in op["transfers"])
            times = [op["forward_s"], op["backward_s"] + op["weight_s"], op["recompute_s"], exposed_s]
        count = ("-" if held["parameters"] <= 0 else "") + (words.count(n) if (n := abs(held["parameters"])) else "")
        rows.append((printable(held["name"]), count, *map(_mib, sizes), *map(_ms, times)))
    causes = sorted(compute["time_by_cause_s"].items(), key=lambda item: -item[1])
    on_host = f", {_mib(memory['host_bytes'])} on the host" if memory["host_bytes"] else ""
    static = sum(memory[key] for key in _STATIC)
    saved = memory["saved_bytes"]
    workspace = memory["workspace_bytes"]
    return (
        f"{_label(memory)}: one layer and one micro-batch, in MiB and ms\n{table(rows)}\n"
        f"  In all: {static / MIB:,.1f} static, {saved / MIB:,.1f} saved, {workspace / MIB:,.1f} workspace{on_host}; "
        f"{1e3 * compute['forward_s']:,.3f} forward, {1e3 * compute['backward_s']:,.3f} backward\n"
        f"  By cause: {', '.join(f'{words.CAUSES[name]} {_ms(time_s)}' for name, time_s in causes) or 'none'}"
    )


def _recompute(switches: list[Data]) -> str:
    rows = [("switch", "peak GiB", "saves", "step", "costs", "in one layer, for one micro-batch")]
    for switch in switches:
        layers = "; ".join(
            f"{printable(kind['kind'])}: {kind['spared_bytes'] / MIB:,.0f} MiB for {1e3 * kind['added_s']:,.2f} ms"
            for kind in switch["layer_kinds"]
        )
        saves = _gib(switch["spared_bytes"])
        costs = f"{switch['added_s'] / switches[0]['step_time_s']:+.1%}"
        saves, costs = (saves, costs) if layers else ("", "")
        rows.append(
            (switch["switch"], _gib(switch["peak_bytes"]), saves, words.seconds(switch["step_time_s"]), costs, layers)
        )
    return f"Each recompute switch alone\n{table(rows, left=(0, 5))}"


def _operator(data: Data, memory: Data, compute: Data) -> Iterator[str]:
    """From one operator's shape to its share of the peak and of the step."""
    stages = [
        (stage, kind["count"])
        for stage in data["memory"]["stages"]
        for kind in stage["layers"]
        if (kind["kind"], kind["recompute"]) == (memory["kind"], memory["recompute"])
    ]
    batches = data["compute"]["micro_batches"]
    layers = sum(count for _, count in stages)
    for held, op in zip(memory["operators"], compute["operators"], strict=True):
        axes = _AXES.get(op["kernel"], ())
        shape = " x ".join(f"{size:,} {axis}" for size, axis in zip(op["shape"], axes, strict=False))
        work = (
            f"{op['flops'] / 1e9:,.1f} GFLOP and {op['moved_bytes'] / MIB:,.1f} MiB moved in {_ms(op['forward_s'])} ms"
        )
        if op["forward_s"]:
            work += f": {op['flops'] / op['forward_s'] / 1e12:,.1f} TFLOP/s, "
            work += f"{op['moved_bytes'] / op['forward_s'] / 1e9:,.0f} GB/s"
        times = {"for the input": op["backward_s"], "for the weights": op["weight_s"], "again": op["recompute_s"]}
        rows = [
            ("Kernel", op["kernel"] + (f", {shape}" if shape else "")),
            ("Forward", work),
            ("Backward", " + ".join(f"{_ms(time_s)} ms {why}" for why, time_s in times.items() if time_s) or "none"),
        ]
        for t in op["transfers"]:
            text = f"{t['kind']} of {_mib(t['bytes'])} MiB over {t['group']}: {_ms(t['time_s'])} ms"
            rows.append(("Traffic", f"{t['direction']} {text}, of which {1e3 * t['exposed_s']:,.3f} exposed"))
        each_s = op["forward_s"] + sum(times.values()) + sum(t["exposed_s"] for t in op["transfers"])
        total = f"{1e3 * each_s:,.3f} ms x {layers:,} layers x {batches:,} micro-batches"
        rows.append(("A step", f"{total} = {words.seconds(each_s * layers * batches)} over the stages below"))
        if held["parameters"]:
            static = (f"{held[key] / MIB:,.1f} MiB {key.removesuffix('_bytes')}" for key in _STATIC)
            rows.append(("Static", f"{held['parameters']:,} parameters: {' + '.join(static)}"))
        dynamic = (f"{held[f'{key}_bytes'] / MIB:,.1f} MiB {key}" for key in ("saved", "rebuilt", "temp"))
        rows.append(("Dynamic", ", ".join(dynamic)))
        for stage, count in stages:
            size = held["saved_bytes"]
            flying = stage["in_flight"]
            product = f"{size / MIB:,.1f} MiB x {count} layers x {flying} in flight"
            rows.append((f"Stage {stage['stage']}", f"{product} = {_gib(size * count * flying)} GiB saved at the peak"))
        yield f"{printable(op['name'])} in {_label(memory)}\n{table(rows, left=(0, 1))}"
