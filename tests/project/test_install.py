"""The project works once installed elsewhere. Its dependencies are this environment's, so no network is needed."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = {
    "planner": "planner",
    "searchspaces": "searchspaces",
    "simulator": "simulator",
    "configs": "planner_configs",
}
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def source(tmp_path):
    """A copy, as a build leaves files behind and reuses stale ones."""
    copy = tmp_path / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is absent")
    git = [
        "git",
        "-C",
        source,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *step, env=env)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_searches_in_an_empty_folder(source, tmp_path, package):
    target, folder = tmp_path / "installed", tmp_path / "empty"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", target, package(source))
    for name, installed in PACKAGES.items():
        assert files(target / installed) == files(source / name)
    shutil.rmtree(source)
    folder.mkdir()
    (folder / "model.yaml").write_text("{layers: 16, hidden: 2048, ffn_hidden: 8192, heads: 16, vocab: 32000}")
    # Without `site` no .pth file is read, so an editable install cannot stand in for this one.
    python = [sys.executable, "-S"]
    where = {"cwd": folder, "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}}
    assert str(target) in run(*python, "-c", "import planner.catalog as c; print(c.ROOT)", **where)
    found = json.loads(
        run(*python, target / "bin/planner", "search", "model.yaml", "--device", "a100", "--json", **where)
    )
    assert found["plan"]["predicted"]["safe"]
    assert [path.name for path in folder.iterdir()] == ["model.yaml"]
