import json
import os
import subprocess
import sys

import pytest

from planner.files import MAX_FILE_BYTES

RECORD = {
    "model": "llama3.2-1b",
    "cluster": {"device": "a100", "gpus": 8},
    "job": {"seq_len": 2048, "global_batch": 64},
    "strategy": {"tp": 2},
}


def line(**changes):
    return json.dumps(RECORD | changes, ensure_ascii=False).encode()


@pytest.fixture
def runs(cli, tmp_path):
    def call(lines, *flags, end=b"\n"):
        (tmp_path / "runs.jsonl").write_bytes(end.join(lines))
        done = cli("estimate", "--runs", tmp_path / "runs.jsonl", *flags)
        done.rows = [json.loads(row) for row in done.out.splitlines()] if "--json" in flags else None
        return done

    return call


def test_a_row_is_the_records_own_estimate_under_the_same_flags(runs, cli, tmp_path):
    (tmp_path / "one.json").write_bytes(line())
    (tmp_path / "slow.yaml").write_text("device: a100-sxm-80gb\nfactors: {time_scale: 2}")
    flags = ("--json", "--pp", 2, "--calibration", tmp_path / "slow.yaml")
    alone = cli("estimate", tmp_path / "one.json", *flags).json()["predicted"]
    rows = runs([line(id="a", measured={"step_time_s": 9}), line()], *flags).rows
    assert rows == [{"id": "a", **alone}, {"id": 2, **alone}]
    assert alone["step_time_s"] > 1.5 * runs([line()], "--json", "--pp", 2).rows[0]["step_time_s"]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"id": ', "not valid JSON"),
        (b"[1, 2]", "one JSON object"),
        (b'{"id": "\xff"}', "UTF-8"),
        (b"[" * 100_000, "nested deeper"),
        (b'{"id": 1, "id": 2}', "twice"),
        (b'{"id": NaN}', "NaN"),
        (b'{"meta": "' + b"x" * 2 * MAX_FILE_BYTES + b'"}', "limit of 4 MiB"),
        (line(strategy={"tp": 3}), "does not divide"),
        (line(strategy=None), "no strategy"),
        (line(job={"seq_len": -1}), "seq_len"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_costs_only_itself(runs, bad, cause):
    done = runs([line(id="a"), bad, line(id="c")], "--json")
    first, second, third = done.rows
    assert (done.status, second["id"], third) == (0, 2, first | {"id": "c"})
    assert cause in second["error"]
    assert "1 of 3 records" in done.err


def test_a_record_cannot_run_code(runs, tmp_path):
    hook = tmp_path / "hook.py"
    hook.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    rows = runs([line(id="h", hook=str(hook)), line(model=str(hook))], "--json").rows
    assert "--hook" in rows[0]["error"]
    assert "error" in rows[1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("end", [b"\r\n", b"\r", b"\n\n", b"\n# a comment\n"])
def test_line_ends_and_a_byte_order_mark_change_nothing(runs, end):
    lines = [line(id="模型\u2028"), line(id="b")]
    assert runs([b"\xef\xbb\xbf" + text for text in lines], "--json", end=end).rows == runs(lines, "--json").rows


def test_the_table_has_a_row_for_each_record(runs):
    header, good, large, bad = runs([line(id="a"), line(id="b", model="llama3-70b"), b"?"]).out.splitlines()
    assert header.startswith("id")
    assert good.endswith("safe")
    assert large.endswith("does not fit")
    assert "error on line 3" in bad


def test_exit_statuses(runs):
    assert runs([line()], "--fit").status == 0
    assert runs([line(), line(model="llama3-70b")], "--fit").status == 1
    assert runs([line(), line(model="llama3-70b")]).status == 0
    assert runs([]).status == runs([b"?"]).status == 2
    for flags in (("--tp", 0), ("--device", "a1000"), ("--margin", -1), ("--framework", "x"), ("--explain",)):
        done = runs([line()], *flags)
        assert (done.status, done.out) == (2, "")


def test_a_row_is_printed_before_the_next_record_arrives():
    command = [sys.executable, "-m", "planner", "estimate", "--runs", "/dev/stdin", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), line(id="first") + b"\n")
        assert json.loads(process.stdout.readline())["id"] == "first"
