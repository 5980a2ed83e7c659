import json
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the Hub. It records what was asked for, and raises `hub.error` if that is set."""

    def download(*arguments):
        download.asked.append(arguments)
        if download.error:
            raise download.error
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
        return str(tmp_path / "config.json")

    download.asked, download.error = [], None
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return download


def test_only_the_config_is_fetched(cli, hub):
    described = cli("describe", "some-org/small.v2", "--json").json()
    assert (described["model"]["name"], described["parameters"]) == ("small.v2", 124_439_808)
    assert hub.asked == [("some-org/small.v2", "config.json")]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "gated"),
        (errors.RepositoryNotFoundError, "no such repo"),
        (errors.LocalEntryNotFoundError, "cannot be reached"),
        (errors.EntryNotFoundError, "has no config.json"),
        (TimeoutError, "cannot fetch"),
    ],
)
def test_failures_name_their_cause(cli, hub, error, message):
    hub.error = error.__new__(error)  # their arguments differ between releases
    result = cli("describe", "some-org/small")
    assert result.status == 2
    assert "some-org/small" in result.err and message in result.err


def test_without_the_extra(cli, hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    result = cli("describe", "some-org/small")
    assert result.status == 2 and "pip install huggingface_hub" in result.err


@pytest.mark.parametrize("name", ["models/missing", "org/model.yaml", "a/b/c", "./b", "llama3-9b"])
def test_a_mistyped_path_is_not_sent_to_the_hub(cli, hub, tmp_path, name):
    (tmp_path / "models").mkdir()
    assert (cli("describe", name).status, hub.asked) == (2, [])
