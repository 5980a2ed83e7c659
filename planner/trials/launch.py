"""One training process's command and environment, from its rank. This is how each stage gets its own recompute."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from planner.frameworks.editing.dialect import RECOMPUTE, SHARDING, STAGES
from planner.frameworks.export import FORMATS, checked
from planner.frameworks.megatron import write_flags as megatron
from planner.frameworks.megatron import write_numerics as numerics
from planner.frameworks.megatron.dependent_flags import NEEDS
from planner.frameworks.megatron.edit_flags import TOPICS
from planner.frameworks.megatron.write_model import shape_flags
from planner.frameworks.mindspeed import write_flags as mindspeed
from planner.frameworks.writing.environment import KEPT_IF_SET
from planner.frameworks.writing.text import groups
from planner.frameworks.writing.unplanned import missing_flags
from planner.plan import Plan
from simulator.errors import InputError
from simulator.layers.hook import Hook

FLAG_LISTS = {"megatron": megatron.flag_list, "mindspeed": mindspeed.flag_list}
# A plan does not fix these. Where it has a use for one, its value is only a default, and the user's own wins.
OPEN_FLAGS = {"--position-embedding-type", "--max-position-embeddings", "--fp8-format", "--moe-router-dtype", "--spec"}
# Where a plan leaves these off, it is because they do not change its cost.
FREE_FLAGS = {"--attention-dropout", "--hidden-dropout", "--moe-router-pre-softmax", "--moe-router-dtype", "--spec"}
# Other ways to choose what a plan chooses, besides the flags that it has a use for.
RIVAL_FLAGS = {flag for keys in (STAGES, RECOMPUTE, SHARDING, "job.precision") for flag in TOPICS[keys].split()}
CHECKPOINT_FLAG = "--ckpt-format"
FSDP_CHECKPOINTS = "fsdp_dtensor"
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
    listed = FLAG_LISTS[name](run)
    gpus = run.strategy.gpus
    rank, ranks = _place(environ, gpus)
    pipeline_rank = rank // (gpus // run.strategy.pp)  # Megatron's pipeline axis varies slowest
    given = _flags_in(command)
    if REORDERING_FLAG in given and listed.by_pipeline_rank:
        raise InputError(f"{REORDERING_FLAG} reorders the ranks, so they would get another stage's recompute")
    flags = listed.flags | (listed.by_pipeline_rank[pipeline_rank] if listed.by_pipeline_rank else {})
    planned = {flag: values for flag, *values in groups(flags)}
    _refuse_other_checkpoints(given, planned)
    planned |= {flag: given[flag] for flag in planned.keys() & OPEN_FLAGS & given.keys()}
    refused = {flag for flag, is_accepted in NEEDS.items() if not is_accepted(run)}
    left_off = (flags.keys() | RIVAL_FLAGS | refused) - planned.keys() - FREE_FLAGS
    of_model = (shape_flags(run) | numerics.flags(run.model)).keys() - planned.keys() - FREE_FLAGS
    kept = {*of_model, "--num-experts", REORDERING_FLAG} - planned.keys()  # removing one would change the model
    removed = left_off - kept
    if given.get("--attention-backend") not in (["unfused"], ["local"]):  # a plan may leave the fused kernel open
        removed.discard("--attention-backend")
    warnings += [*listed.notes, *_clashes(given, planned, removed, kept)]
    if missing := missing_flags(run.model, given):
        warnings.append(f"neither the plan nor the command sets these, so check that the defaults are yours: {missing}")
    if rank == 0:  # the only one that is sure to be on a full node
        warnings += _other_nodes(environ, min(gpus, plan.cluster.gpus_per_node))
    env = {name: value for name, value in listed.env.items() if not (name in KEPT_IF_SET and name in environ)}
    for name, value in env.items():
        if environ.get(name, value) != value:
            warnings.append(f"{name} was {environ[name]!r}, and the plan sets it to {value}")
    words = _without(command, removed | planned.keys())
    for flag, values in planned.items():
        words += [flag, *values]
    return Process(rank, pipeline_rank, words, ranks | env, warnings)


def _refuse_other_checkpoints(given: Mapping[str, list[str]], planned: Mapping[str, list[str]]) -> None:
    """Changing the format unasked could leave a run unable to resume."""
    own = " ".join(given.get(CHECKPOINT_FLAG, []))
    uses_fsdp = planned.get(CHECKPOINT_FLAG) == [FSDP_CHECKPOINTS]
    if own and uses_fsdp and own != FSDP_CHECKPOINTS:
        raise InputError(
            f"the plan shards with Megatron FSDP, which writes only {FSDP_CHECKPOINTS} checkpoints, and the command "
            f"has {CHECKPOINT_FLAG} {own}. Remove that flag and convert any checkpoint to resume from, "
            "or search with --zero 0,1"
        )
    if own == FSDP_CHECKPOINTS and not uses_fsdp:
        raise InputError(
            f"only Megatron FSDP writes the command's {CHECKPOINT_FLAG} {own}, and the plan does not use it. "
            "Remove that flag and convert any checkpoint to resume from, or search with --zero 2,3"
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


def _without(command: Sequence[str], flags: Container[str]) -> list[str]:
    """The command less these flags and their values."""
    words = []
    is_dropped = False
    for word in command:
        if word.startswith("--"):
            is_dropped = word.partition("=")[0] in flags
        if not is_dropped:
            words.append(word)
    return words


def _clashes(
    given: Mapping[str, list[str]], planned: Mapping[str, list[str]], removed: Container[str], kept: Container[str]
) -> Iterator[str]:
    for flag, values in given.items():
        theirs = " ".join([flag, *values])
        if flag in removed:
            yield f"the command's {theirs} is removed, as it conflicts with the plan"
        elif flag in kept:
            yield f"the command sets {theirs}, which the plan leaves off; it stays, so the run is not the planned one"
        elif planned.get(flag, values) != values:
            yield f"the command's {theirs} is replaced by the plan's {' '.join(planned[flag]) or flag}"
