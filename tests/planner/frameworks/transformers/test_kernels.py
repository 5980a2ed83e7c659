"""The Trainer is asked only for kernels that it has for the model. tests/heavy checks which those are."""

import pytest

import planner
from planner.frameworks.apply import apply
from simulator.errors import InputError

JOB = {"framework": "transformers", "device": "h100", "gpus": 32, "seq_len": 1024, "global_batch": 32}
LIGER = {"fused_kernels": True, "fused_cross_entropy": True, "loss_kernel": "linear"}


def exported(model, **settings):
    return planner.export(model, "accelerate", **JOB | {"zero": 3} | settings)


@pytest.mark.parametrize("framework", ["transformers", "transformers-deepspeed"])
@pytest.mark.parametrize("model", ["gpt2", "nemotron-h-56b", "glm-4.5", "t5-v1.1-xxl"])
def test_liger_is_refused_for_a_type_that_it_lacks(model, framework):
    with pytest.raises(InputError, match="Liger has no kernels"):
        exported(model, framework=framework, **LIGER)


@pytest.mark.parametrize(("model", "has_liger"), [("nemotron-h-56b", False), ("qwen2.5-7b", True)])
def test_a_search_turns_liger_on_only_where_it_works(model, has_liger):
    job = planner.search(model, **JOB | {"seq_len": 4096}).plan.job
    assert (job.fused_kernels, job.fused_cross_entropy) == (has_liger, has_liger)


def test_trl_fuses_the_loss_of_any_model():
    assert planner.estimate("gpt2", **JOB, zero=3, trainer="trl").objections == ()


@pytest.mark.parametrize(
    ("model", "settings", "name", "needs"),
    [
        ("gpt-oss-20b", {}, "flex_attention", "Triton"),
        ("gpt-oss-20b", {"packing": True}, "flex_attention", "Triton"),
        ("gpt-oss-20b", {"attention_kernel": "flash3"}, "flash_attention_3", "pip install kernels"),
        ("gemma2-9b", {}, "flash_attention_2", "flash-attn"),
        ("gemma3-27b", {}, "sdpa", ""),
    ],
)
def test_sinks_and_a_softcap_get_a_kernel_that_has_them(model, settings, name, needs):
    written = exported(model, **settings)
    flags = written.data["script_args"]
    assert flags[flags.index("--attn_implementation") + 1] == name
    assert needs in " ".join(written.warnings)


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        ("gemma2-9b", {"attention_kernel": "cudnn"}, "cannot compute a softcap"),
        ("gemma2-9b", {"device": "v100"}, "give --attention unfused"),
        ("gpt-oss-20b", {"framework": "transformers-deepspeed", "cp": 2, "cp_mode": "a2a"}, "no attention sinks"),
        ("mixtral-8x7b", {"trainer": "llama-factory", "expert_kernel": "loop"}, "LLaMA-Factory has no setting"),
    ],
)
def test_a_kernel_that_cannot_be_had_is_refused(model, settings, reason):
    with pytest.raises(InputError, match=reason):
        exported(model, **settings)


@pytest.mark.parametrize("kernel", ["loop", "grouped"])
def test_the_experts_kernel_reads_back_from_a_script(tmp_path, kernel):
    script = tmp_path / "train.sh"
    script.write_text(planner.export("mixtral-8x7b", "torchrun", **JOB, zero=3, expert_kernel=kernel).text)
    assert planner.load(script, model="mixtral-8x7b", device="h100", arg=["train.py"]).job.expert_kernel == kernel


FILES = {
    "axolotl.yaml": "base_model: m\nsequence_len: 1024\nmicro_batch_size: 1\nbf16: true\nattn_implementation: eager\n",
    "swift.sh": "NPROC_PER_NODE=8 swift sft --model m --max_length 1024 --attn_impl eager\n",
    "trl.sh": "torchrun --nproc_per_node 8 -m trl.scripts.sft --model_name_or_path m --per_device_train_batch_size 1 "
    """--attn_implementation eager --model_init_kwargs '{"revision": "r1"}'\n""",
}


@pytest.mark.parametrize("name", FILES)
def test_apply_writes_both_kernels(tmp_path, name):
    path = tmp_path / name
    path.write_text(FILES[name])

    def own_plan():
        return planner.load(path, model="gpt-oss-20b", device="h100", gpus=8)

    for kernel in ("loop", "grouped"):
        plan = own_plan()
        path.write_text(apply(plan.replace(job=plan.job.replace(attention="flash", expert_kernel=kernel)), path).text)
        assert own_plan().job.expert_kernel == kernel
    assert "flex_attention" in path.read_text()
    assert ("r1" in path.read_text()) == ("r1" in FILES[name])


@pytest.mark.parametrize(("model", "is_said"), [("gpt-oss-20b", True), ("gemma2-9b", True), ("llama3-8b", False)])
def test_an_estimate_names_the_attention_that_it_assumes_where_sdpa_fails(cli, model, is_said):
    done = cli("estimate", model, "--framework", "transformers", "--device", "h100", "--gpus", 8, "--zero", 3)
    assert ("Assumes attn_implementation" in done.out) == is_said
