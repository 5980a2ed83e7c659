"""A calibration's runs outrank the simulator."""

import pytest

import planner
from planner.evidence.calibrating import calibrate
from planner.evidence.fitting.factors import before_step_times
from planner.measurements import Measurements
from planner.optimize.outlook import reversals
from planner.optimize.problem import objective_of
from planner.optimize.result import Options

JOB = {"device": "a100", "gpus": 32, "seq_len": 4096, "global_batch": 256}


def plan_of(**settings):
    return planner.estimate("llama3-8b", **JOB | settings)


def run_of(slowdown=1.0, **settings):
    plan = plan_of(**settings)
    return plan.replace(measured={"step_time_s": slowdown * plan.predicted.step_time_s})


@pytest.fixture(scope="module")
def one_slow():
    """Three plans ran as predicted, and a fourth 20% slower."""
    runs = [run_of(tp=8), run_of(tp=4, micro_batch=4), run_of(tp=8, pp=4, micro_batch=2), run_of(1.2, tp=1, pp=4)]
    return runs, calibrate(runs, {}).calibration


def test_a_measured_plan_takes_its_measurement(one_slow):
    runs, calibration = one_slow
    for run in runs:
        predicted = planner.estimate(run.replace(measured=None), calibration=calibration).predicted
        low_s, high_s = predicted.step_time_range_s
        assert low_s < predicted.step_time_s == run.measured["step_time_s"] < high_s
        assert "step_time_s" in predicted.measured
        assert sum(predicted.time_by_cause_s.values()) == pytest.approx(predicted.step_time_s)
        assert predicted.tokens_per_s == pytest.approx(256 * 4096 / predicted.step_time_s)


def test_a_plan_is_recognised_however_it_is_written(one_slow):
    _, calibration = one_slow
    spelling = {"layers_per_stage": "8,8,8,8", "recompute_layers": "0,0,0,0", "cp_mode": "a2a", "zero_group": 8}
    assert "step_time_s" in plan_of(tp=1, pp=4, calibration=calibration, **spelling).predicted.measured
    for change in ({"recompute_layers": 1}, {"seq_len": 2048}, {"grad_dtype": "bf16"}, {"device": "h100"}):
        assert not plan_of(tp=1, pp=4, calibration=calibration, **change).predicted.measured


def test_plans_inherit_more_the_more_alike_they_are(one_slow):
    _, calibration = one_slow

    def slowdown(**settings):
        return (
            plan_of(calibration=calibration, **settings).predicted.step_time_s
            / plan_of(**settings).predicted.step_time_s
        )

    assert (
        1.2 > slowdown(tp=1, pp=4, micro_batch=2) > slowdown(tp=2, pp=2, micro_batch=2) > slowdown(tp=8, micro_batch=2)
    )
    assert slowdown(tp=1, pp=4, micro_batch=2) > 1.06
    assert slowdown(tp=8, micro_batch=2) == pytest.approx(1, abs=0.025)


def test_no_factor_is_below_the_least(one_slow):
    fast = [run_of(0.85, tp=2), run_of(0.85, tp=2, micro_batch=2), run_of(1.15, tp=4)]
    plan = plan_of(tp=1, calibration=calibrate(fast, {}).calibration)
    known = Measurements.of(plan)
    strategies = [plan.chosen.replace(tp=tp, dp=32 // tp, micro_batch=b) for tp in (1, 2, 4, 8) for b in (1, 2, 4, 8)]
    assert known.least_time_factor <= min(map(known.time_factor, strategies)) < 1


def test_a_failure_that_no_constant_explains_still_holds_for_its_plan():
    roomy = {"tp": 8, "pp": 4, "recompute_layers": 2}
    learnt = calibrate([plan_of(**roomy).replace(measured={"oom": True})], {})
    assert learnt.calibration.factors == {} and "left out of the fit" in learnt.notes[0]

    def fits(**change):
        return plan_of(calibration=learnt.calibration, **roomy | change).predicted.fits

    assert not fits() and not fits(recompute_layers=0)
    assert fits(recompute_layers=3) and fits(pp=2)


def test_an_export_warns_by_what_was_measured():
    failed = plan_of(tp=8).replace(measured={"oom": True})
    plan = plan_of(tp=8, calibration=calibrate([failed], {}).calibration)
    assert not any("does not fit" in warning for warning in planner.export(plan_of(tp=8), "megatron").warnings)
    assert any("does not fit" in warning for warning in planner.export(plan, "megatron").warnings)


def test_a_uniformly_slow_cluster_keeps_the_order_of_its_plans():
    runs = [run_of(1.4, tp=2), run_of(1.4, tp=8), run_of(1.4, tp=2, pp=4)]
    assert calibrate(runs, {}).calibration.factors == pytest.approx({"time_scale": 1.4}, rel=0.005)


def test_evidence_can_be_added_to_a_calibration(one_slow, tmp_path):
    runs, whole = one_slow
    first = calibrate(runs[:2], {}).calibration
    both = calibrate(runs[1:], {"calibration": first}).calibration
    assert both.jobs == whole.jobs
    assert both.factors == pytest.approx(whole.factors, rel=0.002)


def test_a_step_time_counts_once_however_often_it_is_given():
    run = run_of(1.3, tp=2)
    first = again = calibrate([run], {}).calibration
    for _ in range(3):
        again = calibrate([run], {"calibration": again}).calibration
    assert again.factors == pytest.approx(first.factors, rel=0.002) and first.factors["time_scale"] > 1.05


def test_a_factor_that_its_user_has_set_is_not_taken_back():
    slow = calibrate([run_of(2, tp=2), run_of(2, tp=8)], {}).calibration
    mended = slow.replace(factors={"time_scale": 1.1})
    assert before_step_times(slow).factors == {} and slow.factors["time_scale"] > 1.5
    assert before_step_times(mended).factors == {"time_scale": 1.1}


def test_adding_a_run_keeps_the_factors_that_no_run_gave():
    start = {"device": "a100", "factors": {"matmul_efficiency": 0.9}}
    calibration = calibrate([run_of(1.4, tp=2)], {"calibration": start}).calibration
    calibration = calibrate([run_of(1.4, tp=8)], {"calibration": calibration}).calibration
    assert calibration.factors["matmul_efficiency"] == 0.9


def test_the_terminal_says_what_is_measured(one_slow, cli, tmp_path):
    runs, calibration = one_slow
    runs[-1].replace(measured=None, calibration=calibration).save(tmp_path / "plan.yaml")
    assert "(measured)" in cli("estimate", tmp_path / "plan.yaml").out
    assert "only plans like this one" in cli("estimate", tmp_path / "plan.yaml", "--micro-batch", 2).out


def test_a_search_does_not_offer_what_was_slow_or_ran_out_of_memory():
    job = {"device": "h100", "gpus": 8, "global_batch": 64, "cp": 1, "vpp": 1}
    found = planner.search("llama3-8b", **job)
    best, second, third = found.plan, *found.alternatives[:2]
    times = [(best, 1.3), (second, 1.0), (third, 1.0)]
    runs = [plan.replace(measured={"step_time_s": n * plan.predicted.step_time_s}) for plan, n in times]
    again = planner.search("llama3-8b", calibration=calibrate(runs, {}).calibration, **job)
    assert again.plan.predicted.step_time_s <= second.predicted.step_time_s * 1.001
    failed = calibrate([best.replace(measured={"oom": True})], {}).calibration.replace(factors={})
    again = planner.search("llama3-8b", calibration=failed, **job)
    assert best.strategy not in [plan.strategy for plan in (again.plan, *again.alternatives)]


def test_turning_a_switch_does_not_escape_a_measurement(one_slow):
    runs, calibration = one_slow
    slow = planner.estimate(runs[-1].replace(measured=None), calibration=calibration).predicted
    graphed = plan_of(tp=1, pp=4, cuda_graphs=True, calibration=calibration).predicted
    assert graphed.step_time_s / graphed.simulated_step_time_s == pytest.approx(
        slow.step_time_s / slow.simulated_step_time_s
    )


def test_a_switch_does_not_cost_a_plan_its_measured_gain():
    calibration = calibrate([run_of(0.88, tp=8)], {}).calibration
    graphed = plan_of(tp=8, cuda_graphs=True, calibration=calibration).predicted
    assert graphed.step_time_s == pytest.approx(0.88 * plan_of(tp=8, cuda_graphs=True).predicted.step_time_s, rel=0.02)


def test_a_plan_without_a_switch_inherits_no_gain_from_a_run_that_had_it():
    graphed = run_of(0.8, tp=8, cuda_graphs=True)
    calibration = calibrate([graphed], {}).calibration.replace(factors={})
    assert plan_of(tp=8, calibration=calibration).predicted.step_time_s == plan_of(tp=8).predicted.step_time_s


def test_a_search_offers_the_fastest_measured_plan_though_a_simpler_one_ties():
    job = {"device": "h100", "gpus": 8, "global_batch": 64, "cp": 1, "pp": 1, "tp": 1, "zero": 1}
    simple = planner.search("llama3.2-1b", **job).plan
    graphed = planner.estimate(simple, cuda_graphs=True)
    step_s = simple.predicted.step_time_s
    runs = [simple.replace(measured={"step_time_s": step_s}), graphed.replace(measured={"step_time_s": 0.998 * step_s})]
    found = planner.search("llama3.2-1b", calibration=calibrate(runs, {}).calibration, **job)
    assert found.plan.predicted.step_time_s == 0.998 * step_s
    assert "CUDA graphs" in found.choices and not simple.job.cuda_graphs
    offered = [(plan.job, plan.strategy) for plan in (found.plan, *found.alternatives)]
    assert len(set(offered)) == len(offered)


def test_a_fix_is_priced_as_its_flags_would_be(cli, tmp_path):
    job = JOB | {"tp": 2, "micro_batch": 2}
    runs = [plan_of(**job).replace(measured={"oom": True}), run_of(0.9, tp=2), run_of(1.1, tp=4, micro_batch=2)]
    plan = plan_of(calibration=calibrate(runs, {}).calibration, **job)
    plan.save(tmp_path / "plan.yaml")
    fixes = cli("estimate", tmp_path / "plan.yaml", "--json").json()["advice"]["suggestions"]
    assert runs[1].measured["step_time_s"] in [fix["step_time_s"] for fix in fixes]
    for fix in fixes:
        fixed = cli("estimate", tmp_path / "plan.yaml", *fix["flags"], "--json").json()["predicted"]
        assert fixed["safe"] and fixed["step_time_s"] == pytest.approx(fix["step_time_s"])


def test_a_reversal_starts_from_the_measured_times():
    def loss_on_a_slower_network(slowdown):
        runs = [run_of(tp=8, zero=3, micro_batch=4), run_of(slowdown, tp=8, pp=4)]
        runs[0] = runs[0].replace(measured={"step_time_s": 0.999 * runs[1].measured["step_time_s"] / slowdown})
        calibration = calibrate(runs, {}).calibration.replace(factors={})
        winner, other = (planner.estimate(run.replace(measured=None), calibration=calibration) for run in runs)
        found = reversals(objective_of(winner, Options(), None), winner, [other])
        return next(some.gain for some in found if some.cause == "network")

    assert (1 + loss_on_a_slower_network(1)) / (1 + loss_on_a_slower_network(1.01)) == pytest.approx(1.01, rel=1e-3)


@pytest.mark.parametrize("key", ["peak_allocated_gib", "peak_reserved_gib"])
@pytest.mark.parametrize("ratio", [0.6, 1, 1.8])
def test_the_memory_needed_follows_a_measured_peak(key, ratio):
    plan = plan_of(tp=4)
    before = plan.predicted.memory_by_rank[0]
    peak_gib = ratio * getattr(plan.predicted, key)
    calibration = calibrate([plan.replace(measured={key: peak_gib})], {}).calibration.replace(factors={})
    (rank,) = plan_of(tp=4, calibration=calibration).predicted.memory_by_rank
    assert 0.9 * peak_gib < rank.needed_gib < peak_gib + 1.1 * (before.needed_gib - before.allocated_gib)
    assert rank.allocated_gib <= peak_gib * 1.000001
    assert ratio != 1 or rank.needed_gib == pytest.approx(before.needed_gib)


def test_memory_reserved_beyond_the_need_is_explained(cli, tmp_path):
    plan = planner.estimate("llama3-8b", framework="torchtitan", device="h100", gpus=8, global_batch=8, tp=1, zero=3)
    reserved_gib = plan.predicted.peak_reserved_gib
    assert reserved_gib > plan.predicted.memory_by_rank[0].needed_gib
    run = plan.replace(measured={"peak_reserved_gib": reserved_gib})
    for given in (run, plan.replace(calibration=calibrate([run], {}).calibration)):
        given.save(tmp_path / "plan.yaml")
        assert "of it is cache" in cli("estimate", tmp_path / "plan.yaml").out
