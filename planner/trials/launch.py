"""One training process's command and environment, from its rank. This is how each stage gets its own recompute."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from planner.frameworks.export import FORMATS, checked
from planner.frameworks.megatron import write_flags as megatron
from planner.frameworks.mindspeed import write_flags as mindspeed
from planner.frameworks.writing.text import groups
from planner.frameworks.writing.unplanned import missing_flags
from planner.plan import Plan
from simulator.errors import InputError
from simulator.layers.hook import Hook

FLAG_LISTS = {"megatron": megatron.flag_list, "mindspeed": mindspeed.flag_list}
# A plan does not fix these. Its values are only defaults, and the user's own win.
OPEN_FLAGS = {
    "--position-embedding-type",
    "--max-position-embeddings",
    "--cross-entropy-fusion-impl",
    "--fp8-format",
    "--moe-router-dtype",
    "--ckpt-format",
    "--spec",
}
# Where a plan leaves these off, it is because they do not change its cost.
FREE_FLAGS = {"--attention-dropout", "--hidden-dropout", "--moe-router-pre-softmax"}
# Other ways to choose what a plan chooses, besides the flags that it has a use for.
RIVAL_FLAGS = {
    "--fp16",
    "--bf16",
    "--recompute-activations",
    "--num-layers-per-virtual-pipeline-stage",
    "--num-virtual-stages-per-pipeline-rank",
    "--pipeline-model-parallel-layout",
    "--decoder-first-pipeline-num-layers",
    "--decoder-last-pipeline-num-layers",
    "--account-for-embedding-in-pipeline-split",
    "--account-for-loss-in-pipeline-split",
    "--microbatch-group-size-per-virtual-pipeline-stage",
    "--num-layer-list",
    "--noop-layers",
    "--num-experts",
    "--use-torch-fsdp2",
    "--use-megatron-fsdp",
    *(f"--recompute-{name}" for name in ("granularity", "method", "num-layers", "modules")),
}
REORDERING_FLAG = "--use-tp-pp-dp-mapping"
# Rank, world size and local rank. torchrun's come first: under srun, Slurm's then count nodes.
RANK_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"))


class Process(NamedTuple):
    rank: int
    pipeline_rank: int
    command: list[str]
    env: dict[str, str]  # to add to the environment
    warnings: list[str]


def prepare(plan: Plan, command: Sequence[str], environ: Mapping[str, str], hook: Hook | None = None) -> Process:
    if plan.framework in FORMATS and plan.framework not in FLAG_LISTS:
        raise InputError(f"{plan.framework} takes a config and no flags; use `planner export --to {plan.framework}`")
    name = plan.framework if plan.framework in FLAG_LISTS else "megatron"
    run, warnings = checked(plan, name, hook)
    listed, s = FLAG_LISTS[name](run), run.strategy
    rank, ranks = _place(environ, s.gpus)
    pipeline_rank = rank // (s.gpus // s.pp)  # Megatron's pipeline axis varies slowest
    given = _flags_in(command)
    if REORDERING_FLAG in given and listed.by_pipeline_rank:
        raise InputError(f"{REORDERING_FLAG} reorders the ranks, so they would get another stage's recompute")
    flags = listed.flags | (listed.by_pipeline_rank[pipeline_rank] if listed.by_pipeline_rank else {})
    planned = {flag: values for flag, *values in groups(flags)}
    unwanted = (flags.keys() | RIVAL_FLAGS | {REORDERING_FLAG}) - planned.keys() - OPEN_FLAGS - FREE_FLAGS
    warnings += [*listed.notes, *_clashes(given, planned, unwanted)]
    if missing := missing_flags(run.model, given):
        warnings.append(f"neither the plan nor the command sets these, so check that the defaults are yours: {missing}")
    if rank == 0:  # the only one that is sure to be on a full node
        warnings += _other_nodes(environ, min(s.gpus, plan.cluster.gpus_per_node))
    warnings += [
        f"{key} was {environ[key]!r}, and the plan sets it to {value}"
        for key, value in listed.env.items()
        if environ.get(key, value) != value
    ]
    added = [[flag, *values] for flag, values in planned.items() if not (flag in OPEN_FLAGS and flag in given)]
    return Process(
        rank, pipeline_rank, [*command, *(w for group in added for w in group)], ranks | listed.env, warnings
    )


def _place(environ: Mapping[str, str], gpus: int) -> tuple[int, dict[str, str]]:
    """This process's rank, and the variables from which Megatron reads it."""
    names = next((names for names in RANK_VARIABLES if names[0] in environ), None)
    if names is None:
        if gpus > 1:
            raise InputError(
                f"the plan is for {gpus} GPUs, but neither RANK nor SLURM_PROCID is set. Run this once for each GPU: "
                "`torchrun ... --no-python planner launch ...` or `srun planner launch ...`"
            )
        return 0, {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    rank, world = (_whole_number(environ, name) for name in names[:2])
    if world != gpus:
        raise InputError(f"the plan is for {gpus} GPUs, but {names[1]} is {world}")
    if rank >= world:
        raise InputError(f"{names[0]} is {rank}, but {names[1]} is only {world}")
    return rank, {
        ours: environ[theirs] for ours, theirs in zip(RANK_VARIABLES[0], names, strict=True) if theirs in environ
    }


def _other_nodes(environ: Mapping[str, str], planned: int) -> Iterator[str]:
    """Slurm lists each node's count, as in 8(x2),4."""
    name = "LOCAL_WORLD_SIZE" if "RANK" in environ else "SLURM_STEP_TASKS_PER_NODE"
    if (found := re.match(r"[0-9]+", environ.get(name, ""))) and found[0] != str(planned):
        yield f"the first node runs {found[0]} ranks ({name}), and the plan's figures are for {planned}"


def _whole_number(environ: Mapping[str, str], name: str) -> int:
    value = environ.get(name, "").strip()
    if not (value.isascii() and value.isdecimal() and len(value) < 10):
        raise InputError(f"{name} should be a whole number, not {value[:40]!r}" if value else f"{name} is not set")
    return int(value)


def _flags_in(command: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in command:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flags[flag] = values = [value] if equals else []
        else:
            values.append(word)
    return flags


def _clashes(given: Mapping[str, list[str]], planned: Mapping[str, list[str]], unwanted: set[str]) -> Iterator[str]:
    if repeated := [flag for flag, values in given.items() if planned.get(flag) == values]:
        yield f"the command already sets {', '.join(repeated)}, as the plan does"
    for flag, values in given.items():
        theirs = " ".join([flag, *values])
        if flag in unwanted:
            yield f"the command sets {theirs}, which the plan leaves off; it stays, so the run is not the planned one"
        elif flag in planned and planned[flag] != values:
            outcome = "kept in place of" if flag in OPEN_FLAGS else "overridden by"
            yield f"the command already sets {theirs}, which is {outcome} the plan's {' '.join(planned[flag]) or flag}"
