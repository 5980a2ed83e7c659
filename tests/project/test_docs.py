"""Runs each `planner` line of the docs' sh blocks, a page in order, in a folder that holds the examples."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [line for line in lines if re.match(r"(\.venv/bin/)?planner ", line)]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page_work(page, cli, tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path / "configs/examples"):
        shutil.copytree(ROOT / "configs/examples", folder, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for line in commands(page):
        line = line.removeprefix(".venv/bin/")
        words = shlex.split(line, comments=True)
        if words[1] == "launch" or re.search(r"[|<>;&$*]", " ".join(words)):  # it execs, or needs a shell
            path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], env=os.environ | path, capture_output=True)
            status, errors = done.returncode, done.stderr
        else:
            done = cli(*words[1:])
            status, errors = done.status, done.err
        assert status == 0, f"{line}\n{errors}"


def test_links_between_pages_lead_somewhere():
    broken = [
        f"{page.name}: {target}"
        for page in PAGES
        for target in re.findall(r"\]\(([^):#\s]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
        if not (page.parent / target).exists()
    ]
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_to_sections_lead_somewhere():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([^):#\s]*)#([^)]*)\)", page.read_text(encoding="utf-8"))
        if anchor not in anchors(page.parent / target if target else page)
    ]
    assert broken == []


def test_the_manual_lists_every_command():
    from planner.cli.main import COMMANDS

    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f"| `{name}" not in manual] == []
