"""The planner beside a user's threads, files and terminal."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import planner


def test_threads_can_search_and_save_to_one_path(tmp_path):
    def work(_):
        plan = planner.search("gpt2", device="a100", gpus=2, global_batch=8, alternatives=0).plan
        for _ in range(10):
            plan.save(tmp_path / "plan.yaml")
        return plan

    with ThreadPoolExecutor(4) as pool:
        plans = list(pool.map(work, range(4)))
    assert all(plan.strategy == planner.load(tmp_path / "plan.yaml").strategy for plan in plans)
    assert [path.name for path in tmp_path.iterdir()] == ["plan.yaml"]


def test_a_script_that_hides_one_of_our_packages_is_named(tmp_path):
    (tmp_path / "simulator.py").write_text("")
    program = [sys.executable, "-c", "import planner; planner.estimate"]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert "simulator.py hides the planner's own package" in done.stderr


def test_a_plan_s_notes_cannot_steer_the_terminal(cli, tmp_path):
    (tmp_path / "plan.json").write_text('{"model": "gpt2", "notes": ["\\u001b[2Jgone"], "strategy": {"tp": 1}}')
    done = cli("estimate", tmp_path / "plan.json", "--device", "a100")
    assert "gone" in done.err and "\x1b" not in done.err + done.out


def test_a_report_for_a_missing_folder_is_refused_before_the_search(cli, tmp_path):
    done = cli("search", "gpt2", "--device", "a100", "--report", tmp_path / "missing/report.html")
    assert (done.status, done.out) == (2, "") and "there is no folder" in done.err and "searching" not in done.err
