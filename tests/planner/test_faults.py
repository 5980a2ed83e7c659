"""Limits, full disks, closed pipes, Ctrl-C and locales."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from planner.files import MAX_FILE_BYTES, MAX_NESTING, parse_json, parse_yaml, replacing
from simulator.errors import InputError

JOB = ["estimate", "gpt2", "--device", "a100", "--tp", "1"]
BOMBS = {
    "aliases.yaml": "meta:\n- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
    "merges.yaml": "meta:\n- &a0 {x: 1}\n" + "".join(f"- &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
    "text.yaml": f"meta: [&a {'x' * 2**20}{', *a' * 50_000}]",
    "loop.yaml": "meta: &a [*a]",
    "deep.yaml": "meta: " + "[" * 10**6,
    "deep.json": '{"meta": ' + "[" * 10**6,
    "deepish.json": '{"meta": ' + "[" * 500 + "]" * 500 + "}",
    "large.yaml": "#" * (MAX_FILE_BYTES + 1),
}


def planner(*arguments, limits=(), **options):
    def cap():
        for kind, most in ((resource.RLIMIT_AS, 2**30), (resource.RLIMIT_CPU, 10), *limits):
            resource.setrlimit(kind, (most, most))

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    return subprocess.run([sys.executable, "-m", "planner", *map(str, arguments)], preexec_fn=cap, **options)


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path, name):
    (tmp_path / name).write_text(BOMBS[name])
    done = planner(*JOB, tmp_path / name, "--json")
    assert (done.returncode, name in done.stderr, "limit" in done.stderr) == (2, True, True), done.stderr


def test_too_long_a_schedule_is_refused_or_priced_under_the_cap():
    flags = ["--pp", 64, "--gpus", 64, "--global-batch", 2**20, "--schedule", "gpipe"]
    done = planner("estimate", "llama3-70b", "--device", "a100", *flags)
    assert done.returncode == 0 or (done.returncode, "limit" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("parse", [parse_json, parse_yaml])
def test_the_nesting_limit_is_exact(parse):
    deepest = "[" * MAX_NESTING + "]" * MAX_NESTING
    assert parse(f"[[], {deepest[1:]}") == json.loads(f"[[], {deepest[1:]}")
    with pytest.raises(InputError, match="limit of 64"):
        parse(f"[{deepest}]")


def test_a_write_that_fails_halfway_leaves_the_old_file(tmp_path):
    (plan := tmp_path / "plan.yaml").write_text("old")
    done = planner(
        *JOB, "-o", plan, limits=[(resource.RLIMIT_FSIZE, 200)], env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert (done.returncode, "cannot write" in done.stderr) == (2, True)
    assert (plan.read_text(), list(tmp_path.iterdir())) == ("old", [plan])


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_ctrl_c_or_a_full_disk_leaves_the_old_file(tmp_path, fault):
    (plan := tmp_path / "plan.yaml").write_text("old")
    with pytest.raises((KeyboardInterrupt, InputError)), replacing(plan) as file:
        file.write("new")
        raise fault
    assert (plan.read_text(), list(tmp_path.iterdir())) == ("old", [plan])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
def test_a_full_disk_under_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        done = planner(*JOB, stdout=full)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "No space left" in done.stderr


def test_a_replaced_file_keeps_its_mode_and_its_links(cli, tmp_path):
    (plan := tmp_path / "plan.yaml").touch(0o600)
    (tmp_path / "link.yaml").symlink_to(plan)
    cli(*JOB, "-o", tmp_path / "link.yaml")
    assert ("gpt2" in plan.read_text(), plan.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize("flag", ["-o", "--layer-costs"])
@pytest.mark.parametrize("name", ["job.yaml", "device.yaml", "calibration.yaml", "shape.yaml", "link.yaml"])
def test_no_input_is_overwritten(cli, tmp_path, monkeypatch, flag, name):
    monkeypatch.chdir(tmp_path)
    texts = {
        "job.yaml": "model: shape.yaml\nstrategy: {tp: 1}",
        "shape.yaml": "model: {layers: 2, hidden: 64, ffn_hidden: 64, heads: 2, vocab: 128}",
        "device.yaml": "like: a100",
        "calibration.yaml": "device: device",
    }
    for own, text in texts.items():
        (tmp_path / own).write_text(text)
    (tmp_path / "link.yaml").symlink_to("job.yaml")
    done = cli("estimate", "job.yaml", "--device", "device.yaml", "--calibration", "calibration.yaml", flag, name)
    assert (done.status, "also an input" in done.err) == (2, True)
    assert {own: (tmp_path / own).read_text() for own in texts} == texts


@pytest.mark.parametrize("flags", [[], ["--explain", "--json"]], ids=["short", "long"])
def test_a_closed_pipe_is_quiet(flags):
    reader, writer = os.pipe()
    os.close(reader)
    done = planner(*JOB, *flags, stdout=writer)
    os.close(writer)
    assert (done.stderr, done.returncode in (0, 141)) == ("", True)


def test_ctrl_c_gives_no_traceback():
    command = [sys.executable, "-m", "planner", "estimate", "--runs", "/dev/stdin", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell's background jobs inherit an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes) as process:
        os.write(process.stdin.fileno(), b"{}\n")
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == (b"", 130)


@pytest.mark.parametrize(
    "locale", [{"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, {"PYTHONIOENCODING": "cp1252"}]
)
def test_names_in_any_script_print_under_any_locale(tmp_path, locale):
    (tmp_path / "名前.yaml").write_bytes("name: 模型-é".encode())
    done = planner(*JOB, tmp_path / "名前.yaml", "-o", tmp_path / "план.yaml", env=os.environ | locale)
    assert done.stdout.startswith("模型-é on"), done.stderr
    assert "模型-é".encode() in (tmp_path / "план.yaml").read_bytes()
