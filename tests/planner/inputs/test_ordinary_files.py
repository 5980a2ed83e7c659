"""Files and flags as people write them give the clean result, or a message that names the cause."""

import json

import pytest
import yaml

from planner.files import parse_yaml
from planner.optimize.request import load_space
from planner.plan import SECTIONS

PLAN = """\
model:
  name: small
  layers: 10
  hidden: 2048
  ffn_hidden: 8192
  heads: 16
  vocab: 32000
cluster:
  device: a100
  gpus: 8
job:
  seq_len: 4000
  global_batch: 64
strategy:
  tp: 2
  pp: 2
  layers_per_stage: [6, 4]
margin_gib: 2
"""
FILES = {
    "plan": PLAN,
    "--device": "like: h100\nname: mine\nmemory_gib: 80\nbf16_tflops: 4000\n",
    "--calibration": "device: a100-sxm-80gb\nfactors:\n  time_scale: 1.25\n  step_s: 0.01\n",
}
SPACE = "tp: [1, 2]\npp: 2\nzero: auto\n"
SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "document marks": lambda text: f"---\n{text}...\n",
    "json": lambda text: json.dumps(yaml.safe_load(text)),
}


@pytest.fixture
def estimate(cli, tmp_path):
    """Estimates PLAN, with one of its files replaced."""

    def call(kind, text, *flags):
        folder = tmp_path / "мои файлы 模型"
        folder.mkdir(exist_ok=True)
        (folder / "plan.yaml").write_text(PLAN)
        (folder / "my file.yaml").write_bytes(text.encode())
        inputs = [] if kind == "plan" else [folder / "plan.yaml", kind]
        return cli("estimate", *inputs, folder / "my file.yaml", *flags, "--json")

    return call


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("kind", FILES)
def test_the_way_a_file_was_saved_changes_nothing(estimate, kind, how):
    assert estimate(kind, SAVED[how](FILES[kind])).json() == estimate(kind, FILES[kind]).json()


@pytest.mark.parametrize("how", SAVED)
def test_the_way_a_space_was_saved_changes_nothing(tmp_path, how):
    (tmp_path / "space.yaml").write_bytes(SAVED[how](SPACE.replace("pp: 2", "pp: '2'\ncp: null")).encode())
    assert load_space(tmp_path / "space.yaml", {}).values == {"tp": (1, 2), "pp": (2,)}


@pytest.mark.parametrize(
    ("kind", "clean", "typed"),
    [
        *(("plan", "4000", typed) for typed in ("4e3", "4.0e+3", '"4000"', "4_000", "4000.0", "04000")),
        ("plan", "layers: 10", "layers: 010"),
        ("plan", "a100", "A100"),
        ("plan", "a100", "A100 SXM 80GB"),
        ("plan", "[6, 4]", "6, 4"),
        ("plan", "tp: 2", "tp: 2\n  cp: null\n  zero:"),
        ("plan", "margin_gib: 2", "margin_gib: 2 GiB\ncalibration: ~\nframework: Megatron"),
        *(("--device", "gib: 80", f"gib: {typed}") for typed in ("80GB", "80 GiB", "80G", "'80'")),
        ("--calibration", "0.01", "1e-2"),
    ],
)
def test_spellings_of_a_value(estimate, kind, clean, typed):
    assert clean in FILES[kind]
    assert estimate(kind, FILES[kind].replace(clean, typed)).json() == estimate(kind, FILES[kind]).json()


@pytest.mark.parametrize(
    ("kind", "clean", "typed", "words"),
    [
        ("plan", "tp: 2", "tp: 2\n  tp: 4", ["my file.yaml", "'tp'", "twice"]),
        ("--device", "name: mine", "name: mine\nname: yours", ["my file.yaml", "'name'", "twice"]),
        ("--calibration", "step_s", "time_scale", ["my file.yaml", "'time_scale'", "twice"]),
        *(("plan", "4000", typed, ["seq_len"]) for typed in ("4,000", "4.096", "4k", "1:06:40", "66:40.0", "yes")),
        ("plan", "4000", "0x" + "f" * 5000, ["seq_len"]),
        ("plan", "4000", "!!bool perhaps", ["not valid YAML"]),
        ("plan", "4000", "!!python/object/apply:os.getpid []", ["not valid YAML"]),
        ("plan", "  tp: 2", "\ttp: 2", ["line 15", r"\t"]),
        ("plan", "seq_len", "seqlen", ["did you mean 'seq_len'"]),
        ("plan", "margin_gib: 2", "version: 2", ["version"]),
        ("plan", "a100", '"a\\0.yaml"', ["file's name"]),
        ("--device", "gib: 80", "gib: 81920 MiB", ["memory_gib"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_could_be_misread_is_refused(estimate, kind, clean, typed, words):
    done = estimate(kind, FILES[kind].replace(clean, typed))
    assert done.status == 2
    assert all(word in done.err for word in words), done.err


def test_a_merged_key_may_be_replaced():
    text = "base: &base {tp: 1, pp: 1}\nsome: {own: &own {<<: *base, tp: 2}}\nother: {<<: *own, pp: 4}\nday: 2025-01-31"
    assert parse_yaml(text)["other"] == {"tp": 2, "pp": 4}
    assert parse_yaml(text)["day"] == "2025-01-31"


BAD = ("0", "-1", ".nan", ".inf", "1e30", "9" * 400)
NUMBERS = {
    "plan": ["layers", "hidden", "ffn_hidden", "heads", "vocab", "gpus", "seq_len", "global_batch", "tp", "pp"],
    "--device": ["memory_gib", "bf16_tflops"],
    "--calibration": ["time_scale"],
}


@pytest.mark.parametrize(("kind", "key"), [(kind, key) for kind, keys in NUMBERS.items() for key in keys])
def test_zero_negative_nan_and_huge_values_are_refused_by_name(estimate, kind, key):
    for value in BAD:
        lines = [
            f"{line.split(':')[0]}: {value}" if line.split()[0] == f"{key}:" else line
            for line in FILES[kind].splitlines()
        ]
        done = estimate(kind, "\n".join(lines))
        assert (done.status, key in done.err) == (2, True), (value, done.err)


@pytest.mark.parametrize(
    "key", [*(key for record in SECTIONS.values() for key in record.model_fields), "margin", "tolerance"]
)
def test_no_flag_takes_a_negative_nan_or_huge_value(estimate, key):
    for value in ("-1", "nan", "1e30"):
        done = estimate("plan", PLAN, f"--{key.replace('_', '-')}={value}")
        assert (done.status, key in done.err) == (2, True), (value, done.err)


def test_a_bad_space_is_refused_by_name(cli, tmp_path):
    for text in [*(f"tp: [2, {value}]" for value in BAD), "tp: 1\ntp: 2", "tp: []"]:
        (tmp_path / "space.yaml").write_text(text)
        done = cli("search", "gpt2", "--device", "a100", "--space", tmp_path / "space.yaml")
        assert (done.status, "space.yaml" in done.err, "tp" in done.err) == (2, True, True), text
