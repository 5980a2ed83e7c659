"""A launch that is a list of flags and an environment, as Megatron's and MindSpeed's are."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from planner.frameworks.writing.target import Export, Run, Start
from planner.frameworks.writing.text import Flags, comments, heading, shell_array, shell_exports, words
from planner.frameworks.writing.unplanned import flags_notes

ARRAY = "MEGATRON_ARGS"
TRIAL = (
    "--mock-data --tokenizer-type NullTokenizer --split 1,0,0 "
    "--train-iters 20 --eval-iters 0 --eval-interval 20 --lr 1e-5 --log-interval 1"
)


@dataclass(frozen=True)
class FlagList:
    script: str  # the stock training script that takes these flags
    flags: Flags
    env: dict[str, str]
    notes: list[str]
    by_pipeline_rank: list[Flags] = field(default_factory=list)  # empty when all ranks agree

    def data(self, run: Run) -> dict[str, Any]:
        data = {"world_size": run.strategy.gpus, "args": words(self.flags), "env": self.env}
        if self.by_pipeline_rank:
            data["args_by_pipeline_rank"] = [words(flags) for flags in self.by_pipeline_rank]
        return data

    def export(self, run: Run) -> Export:
        """A file for bash to source."""
        notes = [*self.notes, *flags_notes(run.model)]
        if self.by_pipeline_rank:
            notes.append(
                "recompute differs by pipeline rank, so one flag list cannot hold it. Start the job with "
                "planner launch, or export it to torchrun or slurm"
            )
        usage = f'Source this in bash, then run: torchrun ... {self.script} "${{{ARRAY}[@]}}" YOUR_OWN_FLAGS'
        usage += ", which name the data, tokenizer and learning rate"
        text = heading(run, run.scenario.framework.version, usage, notes)
        text += shell_exports(self.env) + shell_array(ARRAY, self.flags)
        text += comments(
            f"Pipeline rank {rank} adds: {shlex.join(words(flags)) or 'nothing'}"
            for rank, flags in enumerate(self.by_pipeline_rank)
        )
        return Export(text, self.data(run), tuple(notes))

    def start(self, run: Run) -> Start:
        setup = shell_exports(self.env) + shell_array(ARRAY, self.flags)
        setup += f"""if [ $# -eq 0 ]; then
  echo "No arguments, so this is a short trial on mock data." >&2
  set -- {TRIAL}
fi
"""
        program = f'"${{TRAIN_SCRIPT:-{self.script}}}" "${{{ARRAY}[@]}}" "$@"'
        if self.by_pipeline_rank:
            cases = "".join(
                f'  {rank}) exec "${{PYTHON:-python}}" -u "$@" {shlex.join(words(flags))} ;;\n'
                for rank, flags in enumerate(self.by_pipeline_rank)
            )
            picker = f"case $((RANK / {run.strategy.gpus // run.strategy.pp})) in\n{cases}esac"
            setup += "# Each process adds the recompute flags of its pipeline rank.\n"
            setup += f"BY_PIPELINE_RANK={shlex.quote(picker)}\n"
            program = f'--no-python bash -c "$BY_PIPELINE_RANK" rank {program}'
        usage = f"the flags for data, tokenizer and learning rate. TRAIN_SCRIPT replaces ./{self.script}"
        return Start(usage, setup, program, [*self.notes, *flags_notes(run.model)])
