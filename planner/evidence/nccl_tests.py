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
BUS_FACTOR_TOLERANCE = 0.02
LEAST_PRECISE_RATE = 1  # GB/s; two decimals say too little of a smaller one
_NAME = re.compile("|".join(sorted([*KINDS, *OTHERS], key=len, reverse=True)))
_PROGRAM = re.compile(r"(?<![a-z_])([a-z_]{1,20})_perf\b")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7})\s.{0,40}?Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+(?:\s+\[[^\]]*\])?(.*)")
_HEADING = re.compile(r"#\s+size\s+count\s+type\b")
_FOOTER = re.compile(r"#\s*(?:Avg bus bandwidth|Out of bounds values|Collective test concluded)")
# A row is printed in three pieces, and mpirun's --tag-output and --timestamp-output mark each piece.
_MPIRUN_TAG = re.compile(r"(?:\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4})?(?:\[[^\]\s]{1,80}\]){0,3}<std(?:out|err)>:")
# Current releases fit a figure into a fixed width, so a large one loses its decimals or gains an exponent.
_REAL = r"\d{1,15}(?:\.\d+)?(?:e[-+]\d\d)?"
_START = r"(?:^|[\s:])(?P<size>\d{1,15})\s+\d{1,15}\s+(?:u?int\d+|half|float\d*|double|bfloat16|fp?8\w+)\s"
_ROW_START = re.compile(_START)
FIGURES_A_GROUP = 4  # time, algbw, busbw and the check; out of place, and then in place


@dataclass
class _Table:
    name: str | None
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    rows: list[tuple[int, float]] = field(default_factory=list)  # bytes and seconds, out of place
    bus_factors: list[float] = field(default_factory=list)  # busbw over size / time
    has_root_column: bool | None = None  # None until the heading is seen
    reduces: bool = False
    rooted: bool = False
    cpu_time: bool = False
    is_closed: bool = False


class NcclTestsLog:
    def __init__(self, path: Path, collective: str | None) -> None:
        self._path = path
        self._tables: list[_Table] = []
        self._announced: str | None = None  # the program that the next header belongs to
        self._given = collective and re.sub(r"[-_ ]|perf$", "", collective.lower())
        if self._given and self._given not in KINDS:
            raise InputError(f"unknown collective {collective!r}; {suggest(str(collective), KINDS.values())}")
        self._driver_name = ""
        self._skipped = 0
        self._strays = 0  # rows that belong to no header

    @property
    def found(self) -> bool:
        return bool(self._tables)

    def feed(self, line: str) -> None:
        if "<std" in line:
            line = _MPIRUN_TAG.sub(" ", line)
        table = self._tables[-1] if self._tables else None
        if "_perf" in line and "concluded" not in line and (program := _PROGRAM.search(line)):
            if _NAME.fullmatch(name := program[1].replace("_", "")):
                self._announced = name
        elif "nThread " in line and "minBytes" in line:
            self._begin()
        elif "#" in line and (rank := _RANK.search(line)):
            if table is None or table.rows or table.is_closed:  # its first line was cut off
                table = self._begin()
            table.hosts[int(rank[1])] = rank[2]
            self._driver_name = rank[3].strip() or self._driver_name
        elif "#" in line and _HEADING.search(line):
            if table is None or table.rows or table.is_closed:  # its list of ranks was cut off too
                table = self._begin()
            table.has_root_column = "root" in line
            table.cpu_time = "cputime" in line
        elif table is None:
            return
        elif "#" in line and _FOOTER.search(line):
            table.is_closed = True
        elif row := _ROW_START.search(line):
            self._add_row(table, int(row["size"]), line[row.end() :].split())

    def _begin(self) -> _Table:
        self._tables.append(_Table(self._announced))
        self._announced = None
        return self._tables[-1]

    def _add_row(self, table: _Table, size_bytes: int, cells: list[str]) -> None:
        """`cells` follow the type: perhaps the reduction and the root, and then the figures."""
        operator = cells.pop(0) if cells and cells[0].isalpha() else "none"
        has_root = table.has_root_column
        if has_root is None:
            has_root = bool(cells) and bool(re.fullmatch(r"-1|\d", cells[0]))
        root = cells.pop(0) if has_root and cells else "-1"
        # The check must be there too: a row that is cut within a number must not count.
        if len(cells) < FIGURES_A_GROUP or not all(re.fullmatch(_REAL, cell) for cell in cells[:3]):
            self._skipped += 1
            return
        time_us, _, bus_rate = map(float, cells[:3])
        # From the size and the time, since old versions scaled `algbw` too.
        bus_factor = bus_rate * 1e3 * time_us / size_bytes if size_bytes and bus_rate >= LEAST_PRECISE_RATE else None
        if table.is_closed or _is_of_another_test(table, size_bytes, bus_factor):
            table.is_closed = True
            self._strays += 1
            return
        table.reduces |= operator != "none"
        table.rooted |= not root.startswith("-")
        if size_bytes and time_us:
            table.rows.append((size_bytes, time_us / 1e6))
            if bus_factor:
                table.bus_factors.append(bus_factor)
        elif size_bytes:
            self._skipped += 1

    def add_to(self, evidence: Evidence) -> list[str]:
        """Returns why any table could not be used."""
        evidence.skipped_lines += self._skipped + self._strays
        evidence.device = evidence.device or shipped_device(self._driver_name)
        if self._strays:
            evidence.notes.append(f"{self._path}: rows after the end of a table are left out: their ranks are unknown")
        errors = []
        for table in self._tables:
            if table.rows and (table.name in OTHERS or (table.rooted and not table.name)):
                name = table.name or "a collective with a root"
                evidence.notes.append(f"{self._path}: {name} is left out, since the simulator prices none")
                evidence.skipped_lines += len(table.rows)
                continue
            try:
                kind = self._kind(table, evidence.notes)
            except InputError as error:
                errors.append(str(error))
                evidence.skipped_lines += len(table.rows)
                continue
            nodes = len(set(table.hosts.values()))
            evidence.collectives += [CollectiveTiming(kind, len(table.hosts), nodes, *row) for row in table.rows]
        return errors

    def _kind(self, table: _Table, notes: list[str]) -> CollectiveKind:
        ranks = len(table.hosts)
        if not table.rows:
            raise InputError("a test has no result rows")
        if table.cpu_time:
            raise InputError("a test reports the host's time; run it without -C 1")
        if ranks < 2 or max(table.hosts) != ranks - 1:
            raise InputError("a test does not list all of its two or more ranks, one on each `#  Rank` line")
        possible = _possible_tests(table)
        if name := table.name or self._given:
            if name not in possible:
                raise InputError(f"the bus bandwidths are not those of {KINDS[name]} on {ranks} ranks")
            return KINDS[name]
        if len(possible) == 1:
            return KINDS[possible[0]]
        named = set(_NAME.findall(re.sub(r"[-_]", "", self._path.name.lower())))
        if len(named) == 1 and named <= set(possible) and len(self._tables) == 1:
            kind = KINDS[named.pop()]
            notes.append(f"{self._path}: taken as {kind}, from the file's name")
            return kind
        options = " or ".join(KINDS[name] for name in possible or KINDS)
        raise InputError(f"it does not name its collective; give --collective {options}")


def _is_of_another_test(table: _Table, size_bytes: int, bus_factor: float | None) -> bool:
    """Without a footer between them. Sizes start again in one test too, for each type, but its bus factor stays."""
    if not (bus_factor and table.bus_factors) or size_bytes > table.rows[-1][0]:
        return False
    return abs(bus_factor / table.bus_factors[-1] - 1) > BUS_FACTOR_TOLERANCE


def _possible_tests(table: _Table) -> list[str]:
    """The tests whose bus bandwidth stands to size / time as this one's does."""
    share = 1 - 1 / len(table.hosts)
    factors = dict.fromkeys(KINDS, share) | {"allreduce": 2 * share, "sendrecv": 1}
    names = list(factors)
    if table.bus_factors:
        found = median(table.bus_factors)
        names = [name for name in names if abs(found / factors[name] - 1) < BUS_FACTOR_TOLERANCE]
    return names if table.reduces else [name for name in names if "reduce" not in name]
