"""SAPP's layer description: a user's own time and memory for each kind of layer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from planner.balancing import OptionName, Problem, Recompute
from planner.files import read_data
from planner.plan import Version
from simulator.cost.table import Pass, Row, Table
from simulator.errors import InputError
from simulator.schedules import SCHEDULES, Shape
from simulator.spec import Record
from simulator.spec.record import (
    MAX_LAYERS,
    MAX_MICRO_BATCHES,
    AnyCase,
    Layers,
    LayersOrZero,
    NonNegative,
    Numeric,
    suggest,
)

MB = 2**20
MS = 1e-3
MAX_KINDS = 128
WIDEST_RATIO = 1000


class Keys(NamedTuple):
    """Where an entry states an option's costs."""

    memory: str
    time: str
    share: str
    default_share: float


KEYS: dict[OptionName, Keys] = {
    "full": Keys("memory_recompute", "recompute_time", "recompute_coef", 0.5),
    "both": Keys("memory_both_comm_select", "both_comm_select_time", "both_comm_select_coef", 0.165),
    "selective": Keys("memory_select_rec", "select_rec_time", "select_rec_coef", 0.04),
    "communication": Keys("memory_select_comm", "select_comm_time", "select_comm_coef", 0.125),
    "none": Keys("memory_activation", "backward_time", "backward_coef", 0),
}
_OPTION_KEYS = [key for keys in KEYS.values() for key in keys[:3]]
_Signed = Annotated[float, Field(ge=-1e15, le=1e15), Numeric]


class OptionExtras(Record):
    forward_time: NonNegative | None = None
    weight_time: NonNegative = 0
    memory_workspace: _Signed = 0


class LayerExtras(Record):
    """Under an entry's key `planner`."""

    update_time: NonNegative = 0
    memory_update: _Signed = 0
    options: dict[OptionName, OptionExtras] = Field(default_factory=dict)


class Pipeline(Record):
    """Under the file's key `planner`."""

    version: Version = 1
    time_unit: Literal["ms"] | None = None
    schedule: Annotated[str, AnyCase] | None = None
    pp: Layers | None = None
    vpp: Layers | None = None
    micro_batches: Annotated[int, Field(ge=1, le=MAX_MICRO_BATCHES), Numeric] | None = None
    extra_warm_up: LayersOrZero = 0
    pairs_passes: bool = False
    hop_times: tuple[NonNegative, ...] = ()
    pass_time: NonNegative = 0
    step_time: NonNegative = 0
    memory_buffers: NonNegative = 0
    memory_limits: tuple[_Signed, ...] = ()
    recompute: Recompute = "stage"
    finest_recompute: Recompute = "stage"
    empty_ends: bool = True


class _Costs(Record):
    values: dict[str, NonNegative]


class _Entry(Record):
    name: str = ""
    model_name: str = ""
    type: Annotated[Literal["HEAD", "BODY", "TAIL"], BeforeValidator(lambda word: str(word).strip().upper())]
    nb_layer: LayersOrZero
    time: NonNegative | None = None
    forward_time: NonNegative | None = None
    memory_parameter: NonNegative
    planner: LayerExtras = Field(default_factory=LayerExtras)


def find_description(name: str) -> Mapping[str, Any] | None:
    """The contents of the file, if it is a layer description."""
    path = Path(name)
    if not path.is_file() or path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return None
    data = read_data(path)
    return data if isinstance(data, Mapping) and "layers_description" in data else None


def read_problem(
    data: Mapping[str, Any], settings: Mapping[str, Any], memory_bytes: float | None
) -> tuple[Problem, list[str]]:
    """The problem, and warnings. `settings` may hold pp, vpp, schedule and micro_batches, which override the file's."""
    stated = Pipeline.parse(data.get("planner") or {}, "planner")
    shape = _shape(stated, Pipeline.parse(settings), memory_bytes)
    notes = list[str]()
    unit = MS if stated.time_unit else 1
    entries = data["layers_description"]
    if not isinstance(entries, list) or len(entries) > MAX_LAYERS + 2:
        raise InputError(f"layers_description should be a list of at most {MAX_LAYERS:,} kinds of layer")
    parts: dict[str, list[tuple[Row, int]]] = {"HEAD": [], "BODY": [], "TAIL": []}
    for index, given in enumerate(entries):
        entry, row = _row(given, f"layers_description.{index}", unit, notes)
        if entry.nb_layer:
            parts[entry.type].append((row, entry.nb_layer))
    rows, layers, options = _body(parts["BODY"])
    if len(options) > 2 and not {stated.recompute, stated.finest_recompute} <= {"stage", "none"}:
        raise InputError("planner.recompute: with several recompute options, it should be 'stage'")
    hops = stated.hop_times
    limits = tuple(MB * limit for limit in stated.memory_limits)
    if stated.pp and (stated.pp, stated.vpp or 1) != (shape.pp, shape.vpp):
        notes.append(f"the costs were written for pp {stated.pp} x vpp {stated.vpp or 1}, and depend a little on it")
        hops = (max(hops),) if hops else ()
        limits = (min(limits),) if limits else ()
    limits = _each("memory_limits", limits if memory_bytes is None else (memory_bytes,), shape.pp, "rank")
    table = Table(
        shape,
        rows,
        layers,
        _end("head", parts["HEAD"]),
        _end("tail", parts["TAIL"]),
        tuple(unit * hop for hop in _each("hop_times", hops or (0,), shape.stages - 1, "stage but the last")),
        unit * stated.pass_time,
        unit * stated.step_time,
        MB * stated.memory_buffers,
    )
    _check_scale(table, max(limits))
    granularity = stated.recompute, stated.finest_recompute
    return Problem(table, limits, options, *granularity, stated.empty_ends, bool(stated.time_unit)), notes


def _check_scale(table: Table, limit_bytes: float) -> None:
    """The solver works in whole numbers, which hold only so wide a range."""
    for row in (table.first, *table.rows, table.last):
        costs = list(filter(None, row.options))
        plain = row.under(-1)
        sizes = [row.static_bytes, row.update_bytes, *(size for cost in costs for size in cost[2:4])]
        if max(map(abs, sizes)) > WIDEST_RATIO * limit_bytes > 0:
            raise InputError(f"{row.name!r} takes over {WIDEST_RATIO:,} times a device's memory; both are in MB")
        if max(cost.forward_s + cost.backward_s for cost in costs) > WIDEST_RATIO * (
            plain.forward_s + plain.backward_s
        ):
            raise InputError(f"recompute makes {row.name!r} over {WIDEST_RATIO:,} times slower; use one unit of time")


def _each(key: str, values: tuple[float, ...], count: int, owner: str) -> tuple[float, ...]:
    if len(values) not in (1, count):
        raise InputError(f"planner.{key} has {len(values)} entries; give one, or one for each {owner} ({count})")
    return values * count if len(values) == 1 else values


def _shape(stated: Pipeline, given: Pipeline, memory_bytes: float | None) -> Shape:
    pp = given.pp or stated.pp
    count = given.micro_batches or stated.micro_batches
    needed = {"--pp": pp, "--micro-batches": count, "--memory": memory_bytes or stated.memory_limits}
    if not (pp and count and needed["--memory"]):
        raise InputError(f"a layer description needs {', '.join(flag for flag, value in needed.items() if not value)}")
    schedule = given.schedule or stated.schedule
    if schedule and schedule not in SCHEDULES:
        raise InputError(f"unknown schedule {schedule!r}; {suggest(schedule, SCHEDULES)}")
    vpp = given.vpp or (given.schedule and SCHEDULES[given.schedule].chunks) or stated.vpp
    vpp = vpp or (schedule and SCHEDULES[schedule].chunks) or 1
    if schedule in (None, "1f1b", "interleaved"):  # SAPP and MindFormers call both of these 1f1b
        schedule = "interleaved" if vpp > 1 else "1f1b"
    assert schedule
    if (chunks := SCHEDULES[schedule].chunks) not in (None, vpp):
        raise InputError(f"the {schedule} schedule needs vpp {chunks}, not {vpp}")
    if pp * vpp > MAX_LAYERS:
        raise InputError(f"pp x vpp is {pp * vpp} stages, above the limit of {MAX_LAYERS}")
    if schedule != "interleaved":
        return Shape(schedule, pp, vpp, count)
    return Shape(schedule, pp, vpp, count, stated.extra_warm_up, stated.pairs_passes)


def _row(given: Any, where: str, unit: float, notes: list[str]) -> tuple[_Entry, Row]:
    """With all five options, of which those that the entry lacks are None."""
    if not isinstance(given, Mapping):
        raise InputError(f"{where} should be an object with a type, nb_layer, time and memory_parameter")
    known = [*_Entry.model_fields, *_OPTION_KEYS]
    notes += [f"{where}: {key!r} is ignored; {suggest(str(key), known)}" for key in given if key not in known]
    try:
        entry = _Entry.parse({key: given[key] for key in _Entry.model_fields if key in given}, "values")
        costs = _Costs.parse({"values": {key: given[key] for key in _OPTION_KEYS if given.get(key) is not None}}).values
    except InputError as error:
        raise InputError(str(error).replace("values.", f"{where}.")) from None
    forward = entry.time if entry.forward_time is None else entry.forward_time
    if forward is None:
        raise InputError(f"{where}.time: is missing")
    if entry.type == "BODY" and "memory_activation" not in costs:
        raise InputError(f"{where}.memory_activation: is missing")
    backward = costs.get("backward_time", 2 * forward)
    options = list[Pass | None]()
    for name, keys in KEYS.items():
        own = entry.planner.options.get(name, OptionExtras())
        cost = Pass(
            unit * (forward if own.forward_time is None else own.forward_time),
            unit * costs.get(keys.time, backward * (1 + costs.get(keys.share, keys.default_share))),
            MB * costs.get(keys.memory, 0),
            MB * own.memory_workspace,
        )
        # Without a figure, the weights' gradients take half of a plain backward.
        weight = own.weight_time if name in entry.planner.options else backward / 2
        cost = cost._replace(weight_s=min(unit * weight, cost.backward_s))
        options.append(cost if cost.saved_bytes or name == "none" else None)
    static = MB * entry.memory_parameter
    extras = entry.planner
    return entry, Row(entry.name, tuple(options), static, MB * extras.memory_update, unit * extras.update_time)


def _body(entries: list[tuple[Row, int]]) -> tuple[tuple[Row, ...], tuple[int, ...], tuple[OptionName, ...]]:
    """Entries that cost the same become one kind, and options that no kind has are left out."""
    if not 1 <= (total := sum(count for _, count in entries)) <= MAX_LAYERS:
        raise InputError(f"layers_description should have 1 to {MAX_LAYERS:,} BODY layers, not {total:,}")
    if not any(row.under(-1).forward_s for row, _ in entries):
        raise InputError("every BODY layer's time is 0; fill in the measured times")
    kinds: dict[Row, int] = {}
    rows = list[Row]()
    layers = list[int]()
    for row, count in entries:
        if (kind := kinds.setdefault(row._replace(name=""), len(rows))) == len(rows):
            rows.append(row)
        layers += [kind] * count
    if len(rows) > MAX_KINDS:
        raise InputError(f"{len(rows)} kinds of BODY layer pass the limit of {MAX_KINDS}")
    used = {index: name for index, name in enumerate(KEYS) if any(row.options[index] for row in rows)}
    kept = tuple(row._replace(options=tuple(row.options[index] for index in used)) for row in rows)
    return kept, tuple(layers), tuple(used.values())


def _end(name: str, entries: list[tuple[Row, int]]) -> Row:
    """All HEAD or all TAIL entries as one row."""
    totals = [0.0] * (len(Pass._fields) + 3)
    for row, count in entries:
        totals = [total + count * value for total, value in zip(totals, (*row.under(-1), *row[2:]), strict=True)]
    return Row(name, (Pass(*totals[:-3]),), *totals[-3:])
