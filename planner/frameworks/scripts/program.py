"""Where, in a command's words, the launchers' options end and the training program begins."""

import re
from collections.abc import Sequence

from planner.inputs.shell.values import shown

OVERRIDE = re.compile(r"[+]{0,2}(?P<key>[A-Za-z_]\w*(?:\.\w+)*)=(?P<value>.*)", re.S)  # as Hydra takes them
# Those of Slurm and mpirun that give a count.
SHORT_OPTION = re.compile(r"(?P<name>-np|-[NnG])=?(?P<value>\d+)?")
LONG_NAMES = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks", "-G": "--gpus"}
# These start any program. The others start Python.
_SCHEDULERS = re.compile(r"srun|sbatch|mpirun|mpiexec|horovodrun|docker|singularity|apptainer|ssh")
_PYTHON_LAUNCHERS = re.compile(
    r"torchrun|deepspeed|msrun|accelerate|python[\d.]*|torch\.distributed\.(run|launch)"
    r"|accelerate\.commands\.launch|deepspeed\.launcher\.\w+"
)
# Launchers' options that take no value, so that the next word may be the program.
_SWITCHES = re.compile(r"-[lu]|--(standalone|no[-_]python|use[-_]env|exclusive|label|multi[-_]gpu|module|rm)")


def _is_launcher(word: str) -> bool:
    name = word.rpartition("/")[2]
    return bool(_SCHEDULERS.fullmatch(name) or _PYTHON_LAUNCHERS.fullmatch(name))


def program_index(words: Sequence[str]) -> int:
    """The position of the program, such as `pretrain_gpt.py`, `verl.trainer.main_ppo` or `swift`."""
    if words and words[0].startswith("--"):  # flags alone, as in a file that another script sources
        return 0
    program = None
    needs_python_file = False
    for index, word in enumerate(words):
        previous = words[index - 1] if index else ""
        is_a_value = program is not None and _takes_value(previous) and word in ("deepspeed", "accelerate")
        if _is_launcher(word) and not is_a_value:
            program = None
            needs_python_file = not _SCHEDULERS.fullmatch(word.rpartition("/")[2])
        elif word.startswith("-") or OVERRIDE.fullmatch(word) or word == "launch":
            continue
        elif needs_python_file and (previous == "-m" or word.endswith(".py")):
            return index
        elif program is None and not _takes_value(previous):
            program = index
    return program or 0


def program_name(words: Sequence[str]) -> str:
    """The words that start the program, such as `pretrain_gpt.py` or `megatron sft`. `words` begin with it."""
    program, *rest = words
    if rest and re.fullmatch(r"[a-z]+", rest[0]) and not program.endswith(".py"):
        program += f" {rest[0]}"
    return "" if program.startswith("-") else shown(program)


def _takes_value(word: str) -> bool:
    return word.startswith("-") and "=" not in word and not _SWITCHES.fullmatch(word)
