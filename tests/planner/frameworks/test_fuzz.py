"""Damaged files end in a plan or an InputError."""

import random
import re
from pathlib import Path

import pytest

from planner.inputs.loading import complete, gather
from simulator.errors import InputError

HERE = Path(__file__).parent
FILES = sorted([*(HERE / "configs").iterdir(), *(HERE / "scripts/examples").iterdir()])
ROUNDS = 80
JUNK = [
    *("", "0", "-1", "3", "1e99", "99999999999", "1.5", "NaN", "true", "null", '"auto"', '"x"', "[]", "[1, [2]]", "{}"),
    *('{"a": 1}', "$X", "${", "$((", "$(", '"', "'", "\\", ";", "(", ")", "&&", "|", "#", "<<E", "é", "²", "\0", "\n"),
]


def damaged(text, rng):
    words = re.findall(r'[\w.-]+|"\w*"|\[[^\[\]\n]*]|\{[^{}\n]*}|\s+|.', text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        values = [at for at, word in enumerate(words) if word[:1].isdigit()]
        at = rng.choice(values) if values and rng.random() < 0.5 else rng.randrange(len(words))
        words[at] = rng.choice(JUNK) if rng.random() < 0.8 else rng.choice(words)
    return "".join(words)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_damaged_files(path, tmp_path):
    rng, text, plans = random.Random(path.name), path.read_text(), 0
    supplied = {"device": "h100", "gpus": 64, "seq_len": 512, "global_batch": 64}
    for _ in range(ROUNDS):
        (tmp_path / path.name).write_text(damaged(text, rng))
        try:
            complete(gather(tmp_path / path.name, supplied | rng.choice([{}, {"model": "llama3-8b"}])))
            plans += 1
        except InputError:
            pass
    assert 0 < plans < ROUNDS
