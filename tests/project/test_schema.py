import json

import pytest
from jsonschema import Draft202012Validator

from planner import catalog
from planner.files import parse_yaml, read_data
from planner.schema import plan_schema

SHIPPED = json.loads((catalog.ROOT / "plan.schema.json").read_text())
SCHEMA = Draft202012Validator(SHIPPED)


def test_the_shipped_schema_is_current():
    Draft202012Validator.check_schema(SHIPPED)
    assert plan_schema() == SHIPPED, "run `make schema`"


def test_it_accepts_the_examples_and_presets():
    paths = [*(catalog.ROOT / "examples").glob("*.yaml"), *(catalog.ROOT / "models").glob("*.yaml")]
    paths.remove(catalog.ROOT / "examples/fine-tune.yaml")  # LLaMA-Factory's format, not ours
    assert paths
    for path in paths:
        SCHEMA.validate(read_data(path))


def test_it_accepts_what_estimate_writes(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("like: h100")
    (tmp_path / "slow.yaml").write_text("device: mine\nfactors: {time_scale: 2}")
    flags = ["--device", tmp_path / "mine.yaml", "--calibration", tmp_path / "slow.yaml", "--pp", 2, "--margin", 1]
    SCHEMA.validate(cli("estimate", "gpt2", *flags, "-o", tmp_path / "plan.yaml", "--json").json())
    SCHEMA.validate(read_data(tmp_path / "plan.yaml"))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("job: {seq_len: 4e3, global_batch: '64', precision: null}\nmargin_gib: 2 GiB", True),
        ("model: gpt2\nstrategy: {pp: 2, layers_per_stage: '7,5', recompute_layers: all}", True),
        ("cluster: {device: {like: h100, name: mine, memory_gib: 90}}", True),
        ("$schema: plan.schema.json\nlayers: 6", True),
        ("cluster: {device: {name: mine, memory_gib: 90}}", False),
        ("strategy: {tp: 0}", False),
        ("strategy: {tensor: 2}", False),
        ("job: {precision: int4}", False),
        ("layers: many", False),
        ("moe: {experts: 8}", False),
        ("margin_gib: -1", False),
        ("version: 2", False),
    ],
)
def test_it_agrees_with_the_reader(cli, tmp_path, text, valid):
    (tmp_path / "plan.yaml").write_text(text)
    (tmp_path / "base.yaml").write_text("model: gpt2\ncluster: {device: a100}\nstrategy: {tp: 1}")
    assert SCHEMA.is_valid(parse_yaml(text)) == valid
    assert (cli("estimate", tmp_path / "base.yaml", tmp_path / "plan.yaml").status == 0) == valid
