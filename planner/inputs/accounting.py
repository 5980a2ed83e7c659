"""Accounts for every setting of an input: it is used, or known to be harmless, or named in a warning.

A setting counts as used if the reader asked `Settings` for it. The others are looked up in the format's inventory,
`configs/settings/NAME.yaml`, whose keys are the classes below. Each holds names between spaces, or maps
sections to such names:

    includes: [other inventories]   # this one's own classes win
    read: ...                       # the reader uses it wherever it has an effect
    harmless: ...                   # it changes neither time nor memory by much; `logger.*` covers a free-form section
    less_memory, more_memory, faster, slower, differs: ...   # not modelled, with what the real run does
    other_job: ...                  # not modelled, and it changes the model or the layout

Those of `other_job` and `more_memory` also become doubts, which stand beside every verdict.
A setting that is not modelled is named unless it is off. Write `name=default` for one whose default is not off, and
`name=fp32|float32` if that has several spellings.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Any, NamedTuple

from planner import catalog
from planner.inputs.reading import Reading
from planner.inputs.refusals import FEWEST_TO_REFUSE, STATE_IT_WITH_FLAGS
from planner.inputs.settings import DIFFERS, FASTER, LESS_MEMORY, MORE_MEMORY, SLOWER, Settings, is_off
from simulator.errors import InputError

EFFECTS = {
    "other_job": "the real run has another model or layout",
    "less_memory": LESS_MEMORY,
    "more_memory": MORE_MEMORY,
    "faster": FASTER,
    "slower": SLOWER,
    "differs": DIFFERS,
}
CLASSES = ("read", "harmless", *EFFECTS)
NAMES_IN_A_WARNING = 8
LONGEST_NAME = 80
LIKENESS_OF_A_TYPO = 0.88  # by difflib's ratio: about two letters in a name of sixteen

# An unknown setting looks as if it decides shape or layout if its name has one of the first words and none of the
# second, which are about what surrounds the training step.
_DECISIVE_WORDS = re.compile(
    r"parallel\w*|[tpced]p|[ev]pp|etp|sp|pipe\w*|stages?|split|partition\w*|layout|schedules?|shard\w*|zero\d?|fsdp\d?|"
    r"layers?|hidden|ffn|mlp|heads?|attention|attn|kv|mla|mtp|experts?|moe|topk|vocab|embeddings?|dim|window|"
    r"seq|seqlen|sequence|batch|[mg]bs|recompute|activations?|offload\w*|swap|lora|peft|freeze|frozen|quant\w*|"
    r"fp[48]|vision|vit|encoder|decoder|mamba|hybrid|glu|tie|untie"
)
_INCIDENTAL_WORDS = re.compile(
    r"logs?|logg\w+|wandb|tensorboard|save|load|dir|path|eval\w*|valid\w*|test|lr|coeff?|eps\w*|seed|init|profil\w*|debug|"
    r"timeout|workers|inference|data|dataset"
)


class InventoryEntry(NamedTuple):
    kind: str  # one of CLASSES
    default: str | None = None  # None: it is off


@dataclass(frozen=True)
class Inventory:
    """The settings that a format has."""

    title: str
    names: Mapping[str, InventoryEntry]
    patterns: Mapping[str, InventoryEntry]  # the names with a star

    def entry(self, name: str) -> InventoryEntry | None:
        if name in self.names:
            return self.names[name]
        for pattern, entry in self.patterns.items():
            if fnmatchcase(name, pattern):
                return entry
        # An empty section has no settings of its own.
        return InventoryEntry("harmless") if name in self.sections else None

    @cached_property
    def sections(self) -> set[str]:
        found = set()
        for name in [*self.names, *self.patterns]:
            steps = name.split(".")
            found |= {".".join(steps[:depth]) for depth in range(1, len(steps))}
        return found


@cache
def inventory(name: str) -> Inventory:
    table = catalog.entry("settings", name)
    entries: dict[str, InventoryEntry] = {}
    for included in map(inventory, table.get("includes", ())):
        entries |= {**included.names, **included.patterns}
    for kind in CLASSES:
        for word in _words(table.get(kind, "")):
            setting, has_default, default = word.partition("=")
            entries[setting] = InventoryEntry(kind, default if has_default else None)
    names = {setting: entry for setting, entry in entries.items() if "*" not in setting}
    patterns = {setting: entry for setting, entry in entries.items() if "*" in setting}
    return Inventory(table.get("title", name), names, patterns)


def _words(names: str | Mapping[str, str]) -> list[str]:
    """A class's names: in one text, or in a text for each section, where "." stands for the top level."""
    if isinstance(names, str):
        return names.split()
    return [f"{section}.{word}".lstrip(".") for section, words in names.items() for word in words.split()]


def account(reading: Reading, settings: Settings, inventory_name: str) -> None:
    """Add warnings and doubts about what the reader did not use. Call it last, with the view that has the
    inventory's names. Raises an InputError if most of the settings are unknown: the input is in another format.
    """
    known = inventory(inventory_name)
    # A renamed setting stands under two names, but has one spelling.
    names_of: dict[str, list[str]] = {}
    values = {}
    for name, value in settings.given():
        names_of.setdefault(settings.spell(name), []).append(name)
        values[name] = value

    unmodelled: dict[str, list[str]] = {kind: [] for kind in EFFECTS}
    unknown = []
    for spelt, names in names_of.items():
        if any(map(settings.was_read, names)):
            continue
        entry = next(filter(None, map(known.entry, names)), None)
        if entry is None:
            unknown.append(names[0])
        elif entry.kind in EFFECTS and not _is_default(values[names[0]], entry.default):
            unmodelled[entry.kind].append(spelt)

    if len(unknown) >= FEWEST_TO_REFUSE and 2 * len(unknown) > len(names_of):
        examples = ", ".join(settings.spell(name)[:LONGEST_NAME] for name in unknown[:3])
        raise InputError(
            f"not read: it resembles {known.title}, which lacks {len(unknown)} of its {len(names_of)} settings, "
            f"such as {examples}\n{STATE_IT_WITH_FLAGS}"
        )
    for kind, spellings in unmodelled.items():
        if spellings:
            reading.notes.append(f"not modelled: {listed(spellings)} ({EFFECTS[kind]})")
    reading.doubts += unmodelled["other_job"] + unmodelled["more_memory"]
    if unknown:
        _warn_of_unknown(reading, settings, known, unknown)


def _is_default(value: Any, default: str | None) -> bool:
    if default is None or value is None:
        return is_off(value)
    text = re.sub(r"""[\s'"]""", "", str(value)).lower()
    try:
        return float(text) == float(default)
    except ValueError:
        # An enum or a dtype may be written with its prefix, as in `torch.float32`.
        return text == "none" or bool({text, text.rpartition(".")[2]} & set(default.lower().split("|")))


def _warn_of_unknown(reading: Reading, settings: Settings, known: Inventory, unknown: list[str]) -> None:
    decisive = []
    others = []
    for index, name in enumerate(unknown):
        # Looking for near names is slow, and a file may hold thousands of keys.
        near = _near(name, known) if index < 4 * NAMES_IN_A_WARNING else None
        spelt = settings.spell(name)[:LONGEST_NAME]
        described = f"{spelt} (did you mean {settings.spell(near)}?)" if near else spelt
        is_decisive = known.names[near].kind in ("read", "other_job") if near else False
        if is_decisive or looks_decisive(name):
            decisive.append(described)
            reading.doubts.append(spelt)
        else:
            others.append(described)
    reading.notes.append(f"unknown in {known.title}, and left out: {listed(decisive + others)}")


def _near(name: str, known: Inventory) -> str | None:
    """The known setting of the same section that this one may be a typo for."""
    section, dot, key = name.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in known.names if other.rpartition(".")[0] == section]
    near = difflib.get_close_matches(key[:LONGEST_NAME], siblings, n=1, cutoff=LIKENESS_OF_A_TYPO)
    return section + dot + near[0] if near else None


def looks_decisive(name: str) -> bool:
    """Whether a setting's name suggests that it decides the model's shape or the layout."""
    words = re.split(r"[\W_]+", name.lower().replace("data_parallel", "dp"))
    if any(map(_INCIDENTAL_WORDS.fullmatch, words)):
        return False
    return any(map(_DECISIVE_WORDS.fullmatch, words))


def listed(names: list[str]) -> str:
    """The first few, so that a warning stays short."""
    shown = ", ".join(names[:NAMES_IN_A_WARNING])
    rest = len(names) - NAMES_IN_A_WARNING
    return f"{shown} and {rest} more" if rest > 0 else shown
