"""`python -m planner.refit` on a small folder of made-up runs."""

import json
import math
import runpy
import sys
from types import SimpleNamespace

import pytest
import yaml

from planner import catalog, load
from planner.refit.benchmarks import dispatch_timings
from planner.refit.scoring import Scored, Source, range_factors
from planner.scenarios import scenario_of
from simulator.soundness import checked_strategy
from simulator.spec import Constants
from simulator.step.estimate import predict

MODEL = {"layers": 8, "hidden": 4096, "ffn_hidden": 14336, "heads": 32, "vocab": 32000}
KERNELS = {
    "gemm": "device,dtype,m,n,k,time_us,kind,source\nh100,bf16,8192,8192,8192,1700,fwd,lab\n",
    "grouped_gemm": "device,dtype,groups,m,n,k,time_us,kind,source\nh100,bf16,8,2048,4096,4096,980,fwd,lab\n",
    "attention": "device,kernel,direction,batch,seq,heads,head_dim,v_head_dim,causal,time_us,source\n"
    "h100,cudnn,fwd,1,8192,32,128,128,1,1050,lab\n",
    "collectives": "device,op,ranks,nodes,bytes,time_us,source\nh100,all_reduce,8,1,1000000000,5800,lab\n",
    "norm": "device,kernel,direction,rows,width,time_us,source\nh100,cudnn,fwd,16384,8192,200,lab\n",
}
OPERATORS = {"north": "lab", "east": "lab", "south": "firm"}
UNFITTED = catalog.Fitted([], [], {})


def step_s(run, fitted, factors=None):
    plan = load(run)
    scenario = scenario_of(plan, fitted=fitted).calibrated(factors or {})
    return predict(scenario, checked_strategy(scenario, plan.strategy)).step_time_s


def made_up_runs(source, tier, device, tps):
    """From a world whose element-wise kernels are slower than the priors say."""
    for tp in tps:
        run = {
            "id": f"{source}-{tp}",
            "model": MODEL,
            "cluster": {"device": device, "gpus": 8},
            "job": {"seq_len": 4096, "global_batch": 32},
            "strategy": {"tp": tp, "micro_batch": 2},
            "meta": {"source": source, "tier": tier, "sweep": source, "operator": OPERATORS[source]},
        }
        yield run | {"measured": {"oom": False, "step_time_s": step_s(run, UNFITTED, {"elementwise_factor": 2})}}


def test_a_refit_learns_the_runs_and_leaves_each_operator_out(tmp_path, monkeypatch, capsys):
    sources = {
        "north": ("main", "h100", [1, 2, 4, 8]),
        "south": ("main", "a100", [1, 4]),
        "east": ("extra", "h100", [2]),
    }
    runs = {source: list(made_up_runs(source, *about)) for source, about in sources.items()}
    for folder in ("measured", "kernels", "without"):
        (tmp_path / folder).mkdir()
    for source, own in runs.items():
        (tmp_path / f"measured/{source}.jsonl").write_text("".join(json.dumps(run) + "\n" for run in own))
    for table, text in KERNELS.items():
        (tmp_path / f"kernels/{table}.csv").write_text(text)
    arguments = [tmp_path, "-o", tmp_path / "constants.yaml", "--left-out", tmp_path / "without"]
    monkeypatch.setattr(sys, "argv", ["refit", *map(str, arguments)])
    runpy.run_module("planner.refit", run_name="__main__")

    def read(name):
        return catalog.Fitted(**yaml.safe_load((tmp_path / name).read_text()))

    def error(source, fitted):
        ratios = [step_s(run, fitted) / run["measured"]["step_time_s"] for run in runs[source]]
        return sum(abs(ratio - 1) for ratio in ratios) / len(ratios)

    fitted = read("constants.yaml")
    assert (fitted.measured_devices, fitted.measured_frameworks) == (["a100-sxm-80gb", "h100-sxm"], ["megatron"])
    assert not any(scope.startswith("source") for scope in fitted.factors)
    assert read("without/firm.yaml").measured_devices == ["h100-sxm"]
    assert read("without/lab.yaml").measured_devices == ["a100-sxm-80gb"]
    table = {words[0]: words for words in map(str.split, capsys.readouterr().out.splitlines()) if words}
    for source in sources:
        assert error(source, fitted) < error(source, UNFITTED) / 3
        errors = [100 * error(source, some) for some in (fitted, read(f"without/{OPERATORS[source]}.yaml"))]
        assert list(map(float, table[source][2:4])) == pytest.approx(errors, abs=0.051)


def test_each_side_of_the_range_leaves_a_tenth_of_the_runs_outside():
    """Runs that took from 0.1 less to 0.3 more than predicted, evenly in the logarithm."""
    predicted = SimpleNamespace(step_time_s=1, unvalidated=())
    runs = [SimpleNamespace(measured={"step_time_s": math.exp(-0.1 + 0.001 * index)}) for index in range(401)]
    found = Constants().scaled(range_factors({"lab": Source("main", [Scored(run, predicted) for run in runs])}))
    assert (found.time_spread, found.time_lopsidedness) == pytest.approx(((0.26 + 0.06) / 2, 0.26 / 0.06), rel=0.01)


def test_a_dispatchers_bandwidth_counts_the_senders_own_node(tmp_path):
    path = tmp_path / "dispatch.csv"
    path.write_text(
        "library,device,network,ep,tokens,hidden,top_k,routing,dtype,sms,timed,gb_per_s,one_copy_per,time_us\n"
        "deepep,h800,ib,16,1000,5000,2,uniform,bf16,20,kernel,50,node,\n"
        "deepep,h800,ib,16,1000,5000,2,uniform,bf16,4,kernel,30,node,\n"
    )
    (timing,) = dispatch_timings(path)
    assert timing.time_s == pytest.approx(1.5 * 1000 * 2 * 5000 / 50e9)  # two copies reach 1.5 of two nodes
