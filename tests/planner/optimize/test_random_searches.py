"""The benchmark's 100 jobs, made small: none may crash, and whatever is advised must run and export."""

import runpy
from pathlib import Path

import pytest

import planner
from planner import catalog
from planner.frameworks.export import export_cautions, own_format
from planner.inputs.loading import gather

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "random_searches.py"))
LAYERS = 4


def small_job(seed):
    """A few layers, on a few devices, with a small batch."""
    job = BENCHMARK["random_job"](seed)
    model = dict(gather(job.model, {}).values["model"])
    if "layer_pattern" not in model:
        model["layers"] = LAYERS
    else:
        model["layers"] = min(model["layers"], 2 * LAYERS)
    if "moe" in model:
        model["moe"] = model["moe"] | {"dense_layers": min(1, model["moe"].get("dense_layers", 0))}
        model["moe"] |= {"experts": min(model["moe"]["experts"], 16), "groups": None, "top_groups": None}
    gpus = 6 if job.settings["gpus"] % 3 == 0 else 4
    small = {"gpus": gpus, "global_batch": gpus, "seq_len": min(job.settings["seq_len"], 4096)}
    return {"model": model}, job.settings | small


def test_the_jobs_cover_every_preset_device_and_framework():
    jobs = [BENCHMARK["random_job"](seed) for seed in range(BENCHMARK["JOBS"])]
    assert {job.model for job in jobs} == set(catalog.names("models"))
    for kind in ("device", "framework"):
        assert {job.settings[kind] for job in jobs} == set(catalog.names(f"{kind}s"))


@pytest.mark.parametrize("seed", range(BENCHMARK["JOBS"]))
def test_a_search_ends_in_plans_that_run_and_export_or_in_a_message(seed):
    source, settings = small_job(seed)
    try:
        result = planner.search(source, alternatives=2, **settings)
    except planner.NothingFitsError as error:
        assert "GiB a GPU over" in str(error)
        return
    except planner.InputError as error:
        assert any(cause in str(error) for cause in ("no layout is", "fp8")), error
        return
    assert result.gap <= 0.01 and result.stopped is None
    was_warned = bool(export_cautions(planner.load(source, **settings)))
    for plan in filter(None, (result.plan, *result.alternatives, result.without_libraries)):
        assert plan.predicted.safe and not plan.objections
        if own_format(catalog.framework(plan.framework)) and not was_warned:
            assert planner.export(plan).text
