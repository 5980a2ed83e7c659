import json
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def shared():
    """Other people's data, kept beside the checkout and never in it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the shared data is absent")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process. The result has status, out, err and json()."""
    from planner.cli.main import run

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=lambda: json.loads(out))

    return call
