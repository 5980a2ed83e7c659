"""The tables that nccl-tests and rccl-tests print."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from planner.evidence.drivers import shipped_device
from planner.evidence.records import CollectiveTiming, Evidence
from simulator.errors import InputError
from simulator.layers.op import CollectiveKind
from simulator.spec.record import suggest

# By the test's name without its underscores. The simulator prices none of the others.
KINDS: dict[str, CollectiveKind] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
}
OTHERS = ("alltoallv", "broadcast", "hypercube", "reduce", "scatter", "gather")
_NAME = re.compile("|".join(sorted([*KINDS, *OTHERS], key=len, reverse=True)))
_PROGRAM = re.compile(r"(?<![a-z_])([a-z_]{1,20})_perf\b")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\s.{0,40}?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+(?:\s+\[[^\]]*\])?(.*)")
_REAL = r"\d{1,15}(?:\.\d+)?(?:e[-+]\d\d)?"
_START = r"(?:^|[\s:])(\d{1,15})\s+\d{1,15}\s+(?:u?int\d+|half|float\d*|double|bfloat16|fp?8\w+)\s"
_ROW_START = re.compile(_START)
# The rest of the first group, and something after it: a row that is cut within a number must not count.
_ROW = re.compile(rf"{_START}\s*(?:([a-z]+)\s+)?(?:(-?\d+)\s+)?({_REAL})\s+(\d+\.\d\d)\s+(\d+\.\d\d)\s+\S")


@dataclass
class _Run:
    name: str | None
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    rows: list[tuple[int, float]] = field(default_factory=list)  # bytes and seconds, out of place
    bus_factors: list[float] = field(default_factory=list)
    reduces: bool = False
    rooted: bool = False
    cpu_time: bool = False


class NcclTestsLog:
    def __init__(self, path: Path, collective: str | None) -> None:
        self._path, self._runs = path, list[_Run]()
        self._announced: str | None = None  # the program that the next header belongs to
        self._given = collective and re.sub(r"[-_ ]|perf$", "", collective.lower())
        if self._given and self._given not in KINDS:
            raise InputError(f"unknown collective {collective!r}; {suggest(str(collective), KINDS.values())}")
        self._driver_name, self._skipped = "", 0

    @property
    def found(self) -> bool:
        return bool(self._runs)

    def feed(self, line: str) -> None:
        if "_perf" in line and "concluded" not in line and (program := _PROGRAM.search(line)):
            if _NAME.fullmatch(name := program[1].replace("_", "")):
                self._announced = name
        elif "nThread " in line and "minBytes" in line:
            self._runs.append(_Run(self._announced))
            self._announced = None
        elif not self._runs:
            return
        elif "#" in line and (rank := _RANK.search(line)):
            self._runs[-1].hosts[int(rank[1])] = rank[2]
            self._driver_name = rank[3].strip() or self._driver_name
        elif "cputime" in line and "busbw" in line:
            self._runs[-1].cpu_time = True
        elif row := _ROW.search(line):
            self._add(self._runs[-1], row)
        elif _ROW_START.search(line):
            self._skipped += 1

    def _add(self, run: _Run, row: re.Match[str]) -> None:
        size, operator, root, time_us, _, bus_rate = row.groups()
        run.reduces |= operator not in (None, "none")
        run.rooted |= root is not None and not root.startswith("-")
        if int(size) and float(time_us):
            run.rows.append((int(size), float(time_us) / 1e6))
            if float(bus_rate) >= 1:  # two decimals say too little of a smaller one
                # From the size and the time, since old versions scaled `algbw` too.
                run.bus_factors.append(float(bus_rate) * 1e3 * float(time_us) / int(size))
        elif int(size):
            self._skipped += 1

    def add_to(self, evidence: Evidence) -> list[str]:
        """Returns why any run could not be used."""
        evidence.skipped_lines += self._skipped
        evidence.device = evidence.device or shipped_device(self._driver_name)
        errors = []
        for run in self._runs:
            if run.rows and (run.name in OTHERS or (run.rooted and not run.name)):
                name = run.name or "a collective with a root"
                evidence.notes.append(f"{self._path}: {name} is left out, since the simulator prices none")
                evidence.skipped_lines += len(run.rows)
                continue
            try:
                kind = self._kind(run, evidence.notes)
            except InputError as error:
                errors.append(str(error))
                evidence.skipped_lines += len(run.rows)
                continue
            ranks, nodes = len(run.hosts), len(set(run.hosts.values()))
            evidence.collectives += [CollectiveTiming(kind, ranks, nodes, *row) for row in run.rows]
        return errors

    def _kind(self, run: _Run, notes: list[str]) -> CollectiveKind:
        ranks = len(run.hosts)
        if not run.rows:
            raise InputError("a test has no result rows")
        if run.cpu_time:
            raise InputError("a test reports the host's time; run it without -C 1")
        if ranks < 2 or max(run.hosts) != ranks - 1:
            raise InputError("a test does not list two or more ranks, one on each `#  Rank` line")
        possible = self._possible(run)
        if name := run.name or self._given:
            if name not in possible:
                raise InputError(f"the bus bandwidths are not those of {KINDS[name]} on {ranks} ranks")
            return KINDS[name]
        if len(possible) == 1:
            return KINDS[possible[0]]
        named = set(_NAME.findall(re.sub(r"[-_]", "", self._path.name.lower())))
        if len(named) == 1 and named <= set(possible) and len(self._runs) == 1:
            kind = KINDS[named.pop()]
            notes.append(f"{self._path}: taken as {kind}, from the file's name")
            return kind
        options = " or ".join(KINDS[name] for name in possible or KINDS)
        raise InputError(f"it does not name its collective; give --collective {options}")

    def _possible(self, run: _Run) -> list[str]:
        """The tests whose bus bandwidth stands to size / time as this one's does."""
        share = 1 - 1 / len(run.hosts)
        factors = dict.fromkeys(KINDS, share) | {"allreduce": 2 * share, "sendrecv": 1}
        found = median(run.bus_factors) if run.bus_factors else None
        names = [name for name, factor in factors.items() if found is None or abs(found / factor - 1) < 0.02]
        return names if run.reduces else [name for name in names if "reduce" not in name]
