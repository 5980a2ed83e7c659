"""Whatever a caller passes, the API raises only the planner's own exceptions."""

import pytest

import planner

JOB = {"device": "h100", "gpus": 8, "global_batch": 8, "seq_len": 128, "tp": 1}
CALLS = {
    "source": lambda value: planner.export(value, **JOB),
    "model": lambda value: planner.load({"model": value}, **JOB),
    "to": lambda value: planner.export("gpt2", value, **JOB),
    "hook": lambda value: planner.estimate("gpt2", hook=value, **JOB),
    "calibration": lambda value: planner.estimate("gpt2", calibration=value, **JOB),
    "folder": lambda value: planner.simulate("gpt2", value, **JOB),
    **{
        key: lambda value, key=key: planner.simulate("gpt2", "out", **JOB | {key: value})
        for key in ("ranks", "detailed_micro_batches")
    },
    **{
        key: lambda value, key=key: planner.search("gpt2", **JOB | {key: value})
        for key in ("space", "per_stage_recompute", "gap", "time_limit_s", "alternatives", "tp", "device")
    },
}


@pytest.mark.parametrize("argument", CALLS)
def test_a_wrong_argument(argument, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in (object(), [object()], -2.5, "x" * 5000, "a\0b", "\ud800"):
        with pytest.raises(planner.InputError):
            CALLS[argument](value)
    assert not list(tmp_path.iterdir())


def test_a_search_result_is_not_a_plan():
    result = planner.search("gpt2", alternatives=0, **JOB)
    with pytest.raises(planner.InputError, match="SearchResult"):
        planner.export(result)
