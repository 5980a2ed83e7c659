"""A Hugging Face repo id. Only the repo's config.json is fetched."""

import re
from pathlib import Path

from planner.files import naming, read_data
from planner.inputs.huggingface.config import read_config
from planner.inputs.reading import Reading
from simulator.errors import InputError


def is_repo_id(name: str) -> bool:
    """`org/name`, unless `org` is a folder here: then it is a mistyped path, which should not leave the machine."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name).parent.exists()


def read(repo_id: str) -> Reading:
    with naming(repo_id):
        return read_config(read_data(_fetch(repo_id)), repo_id.partition("/")[2])


def _fetch(repo_id: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(
            "no such file; to read it as a Hugging Face repo id, `pip install huggingface_hub` (the extra `hub`)"
        ) from None
    try:
        return Path(hf_hub_download(repo_id, "config.json"))
    except errors.GatedRepoError:
        cause = "the repo is gated; accept its terms on the Hub and log in with `hf auth login` or HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "no such file, and no such repo on the Hugging Face Hub; a private one needs HF_TOKEN"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        cause = "no such file, and the Hugging Face Hub cannot be reached; give the path of its config.json"
    except errors.EntryNotFoundError:
        cause = "the repo has no config.json"
    except Exception as error:  # the HTTP library, and so its exceptions, differ between releases
        cause = f"cannot fetch config.json from the Hugging Face Hub: {' '.join(str(error).split())}"
    raise InputError(cause)
