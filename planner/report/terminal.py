"""Plain text for the terminal."""

from collections.abc import Iterable, Sequence

from planner.plan import Plan
from planner.report import words
from planner.report.fine_tuning import adapters_text, assumption_lines, run_text
from planner.report.trials.measured import measured_rows, step_text
from simulator.step.prediction import Prediction

MOST_RANKS_SHOWN = 8
BAR_WIDTH = 20


def table(rows: Iterable[Sequence[object]], *, left: Sequence[int] = (0,)) -> str:
    """Indented columns, right-aligned but for those in `left`."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        [cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)] for row in cells
    )
    return "\n".join(("  " + "  ".join(row)).rstrip() for row in aligned)


def _software(plan: Plan) -> str:
    return (
        "a code base that is not tuned" if plan.framework_version == "any" else words.printable(plan.framework_version)
    )


def job_lines(plan: Plan) -> str:
    """The job, and what was assumed about it."""
    cluster = plan.cluster
    job = plan.job
    name = words.printable(plan.model.name)
    training = ", ".join(filter(None, [job.precision, adapters_text(job)]))
    lines = [
        f"{name} on {cluster.gpus:,} x {cluster.device_name}: "
        f"{job.global_batch:,} sequences of {job.seq_len:,} tokens a step, {training}",
        f"Assumes {cluster.inter_node_gbit_per_gpu:g} Gbit/s a GPU between nodes of {cluster.gpus_per_node}, "
        f"and {_software(plan)}.",
        *assumption_lines(plan),
    ]
    values = {"cluster.gpus": cluster.gpus, "job.seq_len": job.seq_len, "job.global_batch": job.global_batch}
    chosen = [
        f"--{key.partition('.')[2].replace('_', '-')} {value}" for key, value in values.items() if key in plan.assumed
    ]
    return "\n".join(lines + ([f"Not given, so assumed: {' '.join(chosen)}"] if chosen else []))


def verdict(plan: Plan) -> str:
    """The one verdict on memory that every view gives. A margin that the user gave is part of the limit."""
    predicted = plan.predicted
    assert predicted
    spare_gib = predicted.capacity_gib - max(rank.needed_gib for rank in predicted.memory_by_rank)
    if plan.margin_gib:
        beyond_gib = spare_gib - plan.margin_gib
        if beyond_gib < 0:
            return f"does not fit: {-beyond_gib:.1f} GiB over, with the margin of {plan.margin_gib:g}"
    if not predicted.fits:
        return f"does not fit: {-spare_gib:.1f} GiB over"
    if predicted.overfills_host:
        return f"fits the GPUs with {spare_gib:.1f} GiB to spare, but not the host"
    if not predicted.safe:
        return f"fits with {spare_gib:.1f} GiB to spare, which is inside the safety margin"
    return f"fits with {spare_gib:.1f} GiB to spare"


def host_memory(plan: Plan, predicted: Prediction) -> str:
    if not predicted.host_memory_gib:
        return ""
    needed = f"{predicted.host_memory_gib:,.0f} GiB of each node's memory"
    if predicted.overfills_host:
        return f"{needed}, which does not fit: a node has {plan.cluster.host_memory_gib:,.0f} GiB"
    return needed


def plan_lines(plan: Plan) -> str:
    """The strategy and its prediction."""
    s = plan.chosen
    predicted = plan.predicted
    assert predicted and s.layers_per_stage
    causes = sorted(predicted.time_by_cause_s.items(), key=lambda item: -item[1])
    shares = [
        f"{words.cause(name, plan)} {share:.0%}"
        for name, time_s in causes
        if (share := time_s / predicted.step_time_s) >= 0.015
    ]
    fsdp = plan.framework == "megatron" and s.zero >= 2
    rows = [
        ("Layout", words.layout(s)),
        ("With", ", ".join(filter(None, ["Megatron FSDP" * fsdp, words.features(s), words.offloads(plan)]))),
        ("Sub-models", s.pp > 1 and s.encoder_layers_per_stage and words.runs(s.encoder_layers_per_stage)),
        ("Layers", s.pp > 1 and words.runs(s.layers_per_stage)),
        ("Recompute", words.recompute(s)),
        ("Step", f"{step_text(predicted)}, {words.count(predicted.tokens_per_s)} tokens/s"),
        ("Each GPU", words.rates(plan)),
        ("Run", run_text(plan)),
        ("Time", ", ".join(shares[:4])),
        ("", ", ".join(shares[4:])),
        ("Memory", verdict(plan) + words.printable(plan.doubt())),
        *measured_rows(plan),
        ("Resuming", words.resuming(predicted)),
        ("Host", host_memory(plan, predicted)),
        (
            "Unvalidated",
            ", ".join(predicted.unvalidated) and f"no real run has tested: {', '.join(predicted.unvalidated)}",
        ),
    ]
    return table([row for row in rows if row[1]], left=(0, 1)) + "\n\n" + memory_table(predicted)


def memory_table(predicted: Prediction) -> str:
    ranks = list(enumerate(predicted.memory_by_rank))
    if len(ranks) > MOST_RANKS_SHOWN:  # both ends, and the fullest
        fullest = max(ranks, key=lambda pair: pair[1].needed_gib)
        ranks = sorted(dict([*ranks[:3], fullest, *ranks[-3:]]).items())
    rows: list[Sequence[object]] = [
        ("GiB", "weights", "grads", "optimizer", "activations", "other", "needed", f"of {predicted.capacity_gib:.1f}")
    ]
    for index, rank in ranks:
        parts = [rank.weights_gib, rank.gradients_gib, rank.optimizer_gib, rank.activations_gib]
        filled = round(BAR_WIDTH * rank.needed_gib / predicted.capacity_gib)
        bar = ("#" * min(filled, BAR_WIDTH)).ljust(BAR_WIDTH, ".") + (
            " over" if rank.needed_gib > predicted.capacity_gib else ""
        )
        rows.append(
            (f"rank {index}", *(f"{gib:.1f}" for gib in (*parts, rank.needed_gib - sum(parts), rank.needed_gib)), bar)
        )
    return table(rows, left=(0, 7))
