"""What `verify` does around a dry run. The dry runs themselves are in tests/heavy."""

import pytest

from planner.cli.main import run
from planner.frameworks.tracing import limits
from planner.frameworks.tracing.records import Alive, Event, Trace
from planner.inputs.loading import complete, gather
from planner.scenarios import priced
from planner.trials import verify
from simulator.spec import GIB

JOB = ["llama3-8b", "--device", "h100", "--gpus", "8", "--global-batch", "8", "--zero", "3"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--framework", "megatron"], ["only on an accelerator", "--fake-process-group"]),
        (["--framework", "fsdp"], ["--framework transformers", "init_process_group"]),
        (["--framework", "deepspeed"], ["--framework transformers-deepspeed"]),
        (["--framework", "torchtitan", "--compile"], ["torch.compile", "fake backend"]),
        (["--framework", "transformers-deepspeed", "--optimizer-offload"], ["offloading"]),
    ],
)
def test_what_cannot_be_traced_is_named_with_the_one_gpu_way(flags, words, capsys):
    assert run(["verify", *JOB, *flags]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in [*words, "One real GPU"])


def test_a_missing_package_names_the_extra(monkeypatch, capsys):
    monkeypatch.setattr(limits, "installed", lambda package: None if package == "peft" else "1")
    assert run(["verify", *JOB, "--framework", "transformers", "--lora-rank", "8"]) == 2
    assert "needs peft; run: pip install 'parallel-planner[verify]'" in capsys.readouterr().err


def test_another_release_of_torchtitan_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(limits, "installed", lambda _: "0.2.2")
    assert run(["verify", *JOB, "--framework", "torchtitan"]) == 2
    assert "--framework-version 0.2.2" in capsys.readouterr().err


def test_a_rank_with_far_less_memory_is_not_traced():
    settings = {"device": "h100", "gpus": 2, "pp": 2, "global_batch": 8, "layers_per_stage": "28,4"}
    assert verify.ranks_to_trace(priced(complete(gather("llama3-8b", settings))).predicted) == [0]


@pytest.mark.parametrize(("gib", "status", "verdict"), [(40, 0, "plan fits"), (90, 1, "does not fit")])
def test_the_trace_is_judged_against_the_device(gib, status, verdict, monkeypatch, capsys):
    alive = [Alive(phase="forward", origin="Linear mm", shape="bfloat16[8]", count=1, size_bytes=gib * GIB)]
    trace = Trace(events=[Event(0, gib * GIB, 0)], peak_phase="forward", alive=alive, stand_ins=[])
    monkeypatch.setattr(limits, "installed", lambda _: "1")
    monkeypatch.setattr(verify, "_run_worker", lambda *_: trace)
    assert run(["verify", *JOB, "--framework", "transformers", "--fit"]) == status
    printed = capsys.readouterr().out
    assert verdict in printed
    assert f"{gib}.00" in printed
