"""A user's own layers and operator formulas."""

import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from simulator.errors import InputError
from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.spec.record import suggest
from simulator.spec.strategy import Module

_AMOUNTS = ("flops", "moved_bytes", "backward_factor", "parameters", "trainable", "saved_bytes", "temp_bytes")


@dataclass(frozen=True, eq=False)
class Hook:
    """`layers` adds parts that `layer_pattern` can name. `operators` rewrites each operator of that name."""

    name: str = ""
    layers: Mapping[str, Callable[[Shard], list[Op]]] = field(default_factory=dict)
    operators: Mapping[str, Callable[[Op, Shard], Op]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise InputError("a Hook's name should be text; give its functions as layers={...} or operators={...}")
        for key, functions in (("layers", self.layers), ("operators", self.operators)):
            if not isinstance(functions, Mapping) or not all(
                isinstance(name, str) and callable(function) for name, function in functions.items()
            ):
                raise InputError(f"a Hook's {key} should map names to functions")


def hooked_layer(hook: Hook, name: str, shard: Shard) -> list[Op]:
    where = f"the hook's layer {name!r}"
    ops = _call(where, hook.layers[name], shard)
    if isinstance(ops, Op) or not isinstance(ops, list | tuple):
        raise InputError(f"{where} should return a list of Op, not {type(ops).__name__}")
    return [_checked(where, op) for op in ops]


def hooked_operator(hook: Hook, op: Op, shard: Shard) -> Op:
    where = f"the hook's formula for {op.name!r}"
    return _checked(where, _call(where, hook.operators[op.name], op, shard))


def _call(where: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        own = traceback.extract_tb(error.__traceback__)[1:2]
        place = "".join(f" at {Path(frame.filename).name}:{frame.lineno}" for frame in own)
        raise InputError(f"{where} failed{place}: {type(error).__name__}: {error}") from error


@cache
def _op_type() -> TypeAdapter[Op]:
    return TypeAdapter(Op)


def _checked(where: str, given: Any) -> Op:
    if not isinstance(given, Op):
        raise InputError(f"{where} gave {type(given).__name__} where an Op belongs")
    try:
        op = _op_type().validate_python(given._asdict())
    except ValidationError as error:
        first = error.errors()[0]
        fault: str | None = f"{first['loc'][0]}: {first['msg'].removeprefix('Input ')}, not {first['input']!r:.40}"
    else:
        if not (fault := _fault(op)):
            return op
    raise InputError(f"{where} gave a bad Op {given.name!r}: {fault}")


def _fault(op: Op) -> str | None:
    collectives = (*op.forward_comm, *op.backward_comm)
    amounts = [(key, getattr(op, key)) for key in (*_AMOUNTS, "launches")]
    amounts += [("measured_s", time_s) for time_s in op.measured_s]
    amounts += [("size_bytes", collective.size_bytes) for collective in collectives]
    for key, amount in amounts:
        if not (math.isfinite(amount) and amount >= 0):
            return f"{key} should be a finite number of at least 0, not {amount}"
    if op.trainable > op.parameters:
        return "trainable exceeds parameters"
    if op.kernel in ("matmul", "attention", "scores") and (len(op.shape) != 4 or min(op.shape) < 1):
        return f"a {op.kernel} kernel needs a shape of four positive numbers, not {op.shape}"
    if op.kernel == "matmul" and not op.flops:
        return "a matmul kernel needs flops"
    if any(min(collective.calls, collective.copies) < 1 for collective in collectives):
        return "a collective's calls and copies should be at least 1"
    for module in (*op.rerun_by, *op.dropped_by):
        if module not in get_args(Module):
            return f"unknown recompute module {module!r}; {suggest(module, get_args(Module))}"
    return None


NO_HOOK = Hook()
