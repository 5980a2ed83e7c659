import itertools
import json
import subprocess
import sys

import pytest

import planner
from planner.inputs.loading import gather


def modules_after(code):
    program = f"import sys; {code}; print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr.split()
    )


def test_the_command_starts_before_any_library_is_imported():
    assert not modules_after("import planner.cli.main") & {"pydantic", "typer", "yaml"}


def test_our_own_files_load_no_other_reader_or_launcher(tmp_path):
    (tmp_path / "plan.yaml").write_text("model: gpt2\ncluster: {device: a100}\n")
    loaded = modules_after(f"import planner; planner.estimate({str(tmp_path / 'plan.yaml')!r}, tp=1)")
    assert not loaded & {
        "planner.frameworks.megatron.read_arguments",
        "planner.inputs.huggingface.config",
        "planner.frameworks.megatron.write_flags",
    }


def test_search_stays_the_function():
    modules_after("import planner.optimize.result, planner; assert callable(planner.search)")
    assert all(getattr(planner, name).__name__ == name and name in dir(planner) for name in planner.__all__)


def test_simulate_from_python(tmp_path):
    summary = planner.simulate("gpt2", tmp_path, device="a100", gpus=2, pp=2, global_batch=4)
    expected = planner.estimate("gpt2", device="a100", gpus=2, pp=2, global_batch=4).predicted
    assert summary.duration_s == pytest.approx(expected.step_time_s, rel=0.005) and len(list(tmp_path.iterdir())) == 4


def test_vocab_flag(cli, tmp_path):
    script = tmp_path / "flags.txt"
    script.write_text("--num-layers 2 --hidden-size 256 --num-attention-heads 4 --max-position-embeddings 128\n")
    assert "give --vocab" in cli("describe", script).err
    assert cli("describe", script, "--vocab", "32e3", "--json").json()["model"]["vocab"] == 32000
    assert (
        cli("estimate", "gpt2", "--device", "a100", "--tp", 1, "--vocab", 999, "--json").json()["model"]["vocab"] == 999
    )


@pytest.mark.parametrize("name", ["", "name:", "name: ''"])
def test_a_device_file_beside_its_plan_takes_its_own_name(cli, tmp_path, name):
    (tmp_path / "mine.yaml").write_text(f"like: a100\n{name}\n")
    plan = {"model": "gpt2", "cluster": {"device": "mine.yaml"}, "strategy": {"tp": 1}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert planner.load(tmp_path / "plan.json").cluster.device_name == "mine"
    assert "device mine" in cli("estimate", "--runs", tmp_path / "plan.json", "--json").json()["unvalidated"]


def test_a_shipped_name_does_not_validate_a_device():
    plan = planner.estimate("gpt2", tp=1, device={"like": "a100", "name": "a100-sxm-80gb", "bf16_tflops": 900})
    assert plan.predicted.unvalidated == ("device a100-sxm-80gb",)


def test_an_encoder_decoder_is_split_evenly_and_a_tower_is_not():
    s = planner.estimate("t5-v1.1-xxl", device="a100", gpus=8, pp=4).strategy
    assert (s.encoder_layers_per_stage, s.layers_per_stage) == ((12, 12, 0, 0), (0, 0, 12, 12))
    s = planner.estimate("t5-v1.1-xxl", device="a100", gpus=3, pp=3).strategy
    assert (s.encoder_layers_per_stage, s.layers_per_stage) == ((16, 8, 0), (0, 8, 16))
    s = planner.estimate("qwen2.5-vl-7b", device="a100", gpus=8, pp=2).strategy
    assert (s.encoder_layers_per_stage[1], s.layers_per_stage) == (0, (14, 14))


@pytest.mark.parametrize(
    "settings",
    [{"framework": "mindspeed", "pp": 2, "vpp": 2, "schedule": "dualpipev"}, {"framework": "mindformers", "zero": 3}],
)
def test_what_only_the_export_lacks_is_no_objection(settings):
    plan = planner.estimate("llama3-8b", device="ascend-910b", gpus=16, **settings)
    assert plan.objections == ()
    with pytest.raises(planner.InputError, match="the export has no"):
        planner.export(plan)


def test_search_warns_of_a_job_that_its_export_refuses(cli):
    search = ("search", "gpt2", "--device", "a100", "--gpus", 1, "--global-batch", 4)
    assert "will refuse this job: job.lora_rank" in cli(*search, "--lora-rank", 8).err
    assert "refuse" not in cli(*search).err


def test_search_saves_before_it_prints(cli, tmp_path, monkeypatch):
    def closed(_):
        raise BrokenPipeError(32, "Broken pipe")

    search = ("search", "gpt2", "--device", "a100", "--gpus", 1, "--global-batch", 4, "--json", "-o")
    unsaved = cli(*search, tmp_path / "absent" / "plan.yaml")
    assert unsaved.status == 2 and "there is no folder" in unsaved.err
    monkeypatch.setattr("planner.cli.search.print_json", closed)
    monkeypatch.setattr(sys, "stdout", sys.stdout)  # which Typer wraps on a closed pipe
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    cli(*search, tmp_path / "plan.yaml")
    assert planner.load(tmp_path / "plan.yaml").strategy


@pytest.mark.parametrize("keys", list(itertools.permutations(["layers_per_stage", "pp", "gpus", "dp"])))
def test_the_order_of_overrides_does_not_matter(keys):
    given = {"model": "llama3-8b", "cluster": {"device": "h100", "gpus": 8}, "strategy": {"pp": 4}}
    overrides = {"layers_per_stage": "15,17", "pp": 2, "gpus": 16, "dp": 8}
    strategy = gather(given, {key: overrides[key] for key in keys}).values["strategy"]
    assert strategy == {"pp": 2, "dp": 8, "layers_per_stage": "15,17"}
