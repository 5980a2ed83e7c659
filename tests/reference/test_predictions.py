"""The simulator still predicts what predictions.json holds. Run as a script, this file renews it."""

import json
from pathlib import Path

import pytest
import yaml

import planner

HERE = Path(__file__).parent
PLANS = yaml.safe_load((HERE / "plans.yaml").read_text(encoding="utf-8"))
STORED = HERE / "predictions.json"
DIGITS = 7


def figures(name):
    predicted = planner.estimate(**PLANS[name]).predicted
    found = {
        "step_time_s": predicted.step_time_s,
        "slowest_s": predicted.step_time_range_s[1],
        "mfu": predicted.mfu,
        "reserved_gib": predicted.peak_reserved_gib,
        "host_memory_gib": predicted.host_memory_gib,
    }
    found |= {f"{cause}_s": time_s for cause, time_s in predicted.time_by_cause_s.items()}
    ranks = predicted.memory_by_rank
    found |= {f"first rank's {key}": gib for key, gib in ranks[0].to_dict().items()}
    if len(ranks) > 1:
        found |= {f"last rank's {key}": gib for key, gib in ranks[-1].to_dict().items()}
    return found


@pytest.mark.parametrize("name", PLANS)
def test_the_prediction_is_the_stored_one(name):
    stored = json.loads(STORED.read_text(encoding="utf-8"))
    assert figures(name) == pytest.approx(stored[name], rel=10 ** (1 - DIGITS), abs=1e-9)


def renew():
    rounded = {name: {key: float(f"{value:.{DIGITS}g}") for key, value in figures(name).items()} for name in PLANS}
    STORED.write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    renew()
