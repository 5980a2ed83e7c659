"""Which framework, and which release of it, the inputs ask for."""

from collections.abc import Mapping
from typing import Any

from planner import catalog
from planner.versions import names_version
from simulator.spec import Framework
from simulator.spec.framework import release_of
from simulator.spec.record import parse_value


def chosen_framework(values: Mapping[str, Any]) -> tuple[Framework, list[str]]:
    """The framework, and a note if its release is not the one that was asked for."""
    default = catalog.framework(str(values.get("framework", "megatron")))
    wanted = values.get("framework_version", default.version)
    if wanted == default.version:
        return default, []
    known = catalog.framework_versions(default.name)
    wanted = _as_text(wanted, known)
    if wanted not in known and _is_a_known_release(wanted):
        return default, []  # a stored plan is being tried under another framework
    chosen = catalog.framework(default.name, wanted)
    if names_version(wanted, chosen.version):
        return chosen, []
    note = f"{default.name} {wanted[:40]!r} is not a release that the planner knows; it assumes {chosen.version}"
    return chosen, [note]


def _as_text(wanted: Any, known: tuple[str, ...]) -> str:
    if isinstance(wanted, bool) or not isinstance(wanted, int | float):
        return str(parse_value(str, wanted, "framework_version")).strip()
    # YAML reads an unquoted 0.20 as the number 0.2.
    for version in known:
        series = ".".join(str(number) for number in release_of(version)[:2])
        if series and float(series) == wanted:
            return series
    return str(float(wanted))


def _is_a_known_release(text: str) -> bool:
    return any(text in catalog.framework_versions(name) for name in catalog.names("frameworks"))
