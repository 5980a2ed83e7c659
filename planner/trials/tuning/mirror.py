"""The scratch copy of the working folder that a trial runs in.

Relative paths find the user's code and data there. What the trial writes at its top stays there, and so does what it
writes into a folder of outputs, which is empty. Any other folder is a link to the real one.
"""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

LARGEST_COPY_BYTES = 2**20  # a smaller file is copied, so that a trial that overwrites it does no harm
# What earlier runs left, which a trial must neither resume from nor write into.
_OUTPUT_NAME = re.compile(
    r"(?i)ckpt|checkpoint|^(saves?|out|outputs?|results?|runs|logs?|wandb|tensorboard|tb|nemo_experiments)$"
    r"|\.(log|out|err|pt|pth|safetensors)$"
)
_INPUT_ENDINGS = ("", ".bin", ".idx")  # Megatron's data path is the start of two names
_CHECKPOINT_SIGNS = ("latest_checkpointed_iteration.txt", "latest", "checkpoint-[0-9]*", "checkpoint/step-[0-9]*")


def mirror(origin: Path, scratch: Path, tuning: Path, inputs: Iterable[str] = ()) -> None:
    """It leaves out earlier runs' outputs but for the `inputs` among them, and the folder of the `tuning` itself."""
    for entry in origin.iterdir():
        with suppress(OSError):  # what we cannot read, the trial cannot either
            _mirror_entry(entry, scratch / entry.name, tuning)
    for name in inputs:
        if not os.path.isabs(name) and ".." not in Path(name).parts:
            for ending in _INPUT_ENDINGS:
                path = os.path.normpath(name + ending)
                if os.path.exists(origin / path):
                    _link_input(origin / path, scratch / path)


def is_linked(entry: Path) -> bool:
    """Whether what a trial writes to this entry of the working folder reaches the real one."""
    is_copied = entry.is_file() and entry.stat().st_size <= LARGEST_COPY_BYTES
    return not (is_copied or _is_output(entry))


def _mirror_entry(entry: Path, copy: Path, tuning: Path) -> None:
    if entry.resolve() == tuning or os.path.lexists(copy):
        return
    if _is_output(entry):
        if entry.is_dir():
            copy.mkdir()
    elif entry.resolve() in tuning.parents:
        _link_beside_tuning(entry, copy, tuning)
    elif is_linked(entry):
        copy.symlink_to(entry)
    else:
        shutil.copy(entry, copy)


def _link_beside_tuning(folder: Path, copy: Path, tuning: Path) -> None:
    copy.mkdir()
    for entry in folder.iterdir():
        if entry.resolve() in tuning.parents and not entry.is_symlink():
            _link_beside_tuning(entry, copy / entry.name, tuning)
        elif entry.resolve() != tuning and not _is_output(entry):
            (copy / entry.name).symlink_to(entry)


def _link_input(entry: Path, copy: Path) -> None:
    if copy.is_dir() and not copy.is_symlink() and not any(copy.iterdir()) and not copy.samefile(entry):
        copy.rmdir()  # the empty stand-in for an output
    if not os.path.lexists(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.symlink_to(entry)


def _is_output(entry: Path) -> bool:
    if entry.suffix in (".py", ".sh"):
        return False
    if _OUTPUT_NAME.search(entry.name):
        return True
    return entry.is_dir() and any(any(entry.glob(sign)) for sign in _CHECKPOINT_SIGNS)
