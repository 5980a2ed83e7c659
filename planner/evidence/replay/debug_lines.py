"""The lines that NCCL and RCCL print under NCCL_DEBUG=INFO."""

import re
from collections.abc import Iterable
from itertools import pairwise

from planner.evidence.replay.call_log import CallLog, Member
from planner.evidence.replay.calls import KINDS, PAIRED, Process, checked_call
from simulator.spec.record import MAX_GPUS

_MARK = " NCCL INFO "
_PREFIX = re.compile(r"([\w.-]+):(\d{1,10}):\d+ \[\d+\]$")
_PREFIX_LENGTH = 300
_POINTER = r"(0x[0-9a-f]{1,16}|\(nil\)|0)"
_CALL = re.compile(
    rf"(?:\w+_nccl|mscclFunc)?(\w+): opCount ([0-9a-f]{{1,16}}) sendbuff {_POINTER} recvbuff {_POINTER} (?:acc \S+ )?"
    rf"count (\d{{1,20}}) datatype (\d{{1,9}}) op (-?\d{{1,10}}) root (-?\d{{1,10}}) comm {_POINTER} "
    rf"\[nranks=(\d{{1,7}})\] stream {_POINTER}(?: task \d+ globalrank (\d{{1,7}})(?=\s|$))?"
)
_LIFE = re.compile(
    rf"comm {_POINTER} rank (\d{{1,7}}) nranks (\d{{1,7}}) cudaDev (\d{{1,7}})"
    r"(.{0,400}?)- (Init|Destroy|Abort) COMPLETE"
)
_DETAIL = re.compile(r"\b(commId|parent|color|splitCount|childCount) (\S+)")


def read(lines: Iterable[str], call_log: CallLog) -> int:
    """Returns how many lines were understood. Processes write into each other's lines, so each prefix starts anew."""
    understood = 0
    for line in lines:
        if "opCount" not in line and "COMPLETE" not in line:
            continue
        pieces = line.split(_MARK)
        if len(pieces) == 1:
            call_log.skipped_lines += "sendbuff" in line or "nranks" in line
        for before, text in pairwise(pieces):
            if ": opCount" in text or ("COMPLETE" in text and "nranks" in text):
                process = _process(before[-_PREFIX_LENGTH:], call_log)
                done = process is not None and (_call(process, text, call_log) or _life(process, text, call_log))
                understood += done
                call_log.skipped_lines += not done
    return understood


def _process(before: str, call_log: CallLog) -> Process | None:
    prefix = _PREFIX.search(before, before.rfind(" ", 0, before.rfind(" ")) + 1)
    if prefix is None:
        return None
    host, pid = prefix.groups()
    if (host, pid) in call_log.processes or not prefix.start():
        return host, pid
    # After an unfinished line, the host's name is glued to that line's last word.
    return next((known for known in call_log.processes if known[1] == pid and host.endswith(known[0])), (host, pid))


def _address(pointer: str) -> int:
    return int(pointer, 16) if pointer.startswith("0x") else 0


def _call(process: Process, text: str, call_log: CallLog) -> bool:
    found = _CALL.match(text)
    if found is None or (kind := KINDS.get(found[1].lower())) is None:
        return False
    _, launch, source, target, elements, datatype, reduction, root, pointer, ranks, stream, own = found.groups()
    size = int(ranks)
    rank = None if own is None else int(own)
    call = checked_call(kind, size, int(elements), int(datatype), int(reduction), int(root))
    if call is None or size > MAX_GPUS or (rank or 0) >= size:
        return False
    member = call_log.member(process, pointer, size, rank)
    log = call_log.log(process)
    op_count = int(launch, 16)
    # Grouped calls share an opCount. Some versions leave it at 0, which then says nothing about collectives.
    mark = (member, op_count, kind in PAIRED) if op_count or kind in PAIRED else None
    if mark is None or mark != log.last_mark:
        call_log.launch(log)
    log.last_mark = mark
    buffers = zip((_address(source), _address(target)), call.buffer_bytes(size), strict=True)
    call_log.add(member, call, op_count, stream, buffers)
    return True


def _life(process: Process, text: str, call_log: CallLog) -> bool:
    found = _LIFE.search(text)
    if found is None:
        return False
    pointer = found[1]
    rank = int(found[2])
    size = int(found[3])
    device = int(found[4])
    if not rank < size <= MAX_GPUS:
        return False
    call_log.setup_calls += 1
    if found[6] != "Init":
        call_log.destroy(process, pointer)
        return True
    details = dict(_DETAIL.findall(found[5]))
    member = Member(process, size, rank, device, from_start=True)
    if parent := call_log.log(process).handles.get(details.get("parent", "")):
        parent.splits += 1
    if "commId" in details:
        member.identity = details["commId"], details.get("color")
    elif parent:
        member.parent = parent
        member.identity = details.get("splitCount") or details.get("childCount") or parent.splits, details.get("color")
    call_log.create(pointer, member)
    return True
