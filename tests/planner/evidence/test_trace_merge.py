import gzip
import json
from collections import Counter

import pytest


def rank_file(synthetic, stage, contents, data=0, folder="run"):
    return synthetic.write(f"{folder}/benchmark-data-{data}-pipeline-{stage}-tensor-0.json", contents)


@pytest.mark.parametrize("tag", ["pp", "app"])
def test_equals_the_published_merge(cli, shared, tmp_path, tag):
    folder = shared / "samples/megatron-trace" / f"data-1-pipeline-4-tensor-1-{tag}"
    done = cli("trace", "merge", folder, "-o", tmp_path / "out.json")
    ours = json.loads((tmp_path / "out.json").read_text())
    theirs = json.loads(gzip.decompress((folder / f"{folder.name}-aggregated.json.gz").read_bytes()))
    assert (done.status, done.err, len(ours)) == (0, "", 10240)
    assert Counter(json.dumps(e, sort_keys=True) for e in ours) == Counter(
        json.dumps(e, sort_keys=True) for e in theirs
    )
    assert [event["ts"] for event in ours] == [event["ts"] for event in theirs]


def test_an_iteration_starts_after_the_slowest_rank_and_its_pad(cli, synthetic, tmp_path):
    rank_file(synthetic, 0, synthetic.rank_records(0))
    rank_file(synthetic, 1, synthetic.rank_records(1, step_ms=120))
    rank_file(synthetic, 0, b"\xef\xbb\xbf" + json.dumps(synthetic.rank_records(0), indent=1).encode(), data=1)
    synthetic.write(
        "run/benchmark-global-3-data-1-pipeline-1-tensor-0.json.gz",
        gzip.compress(json.dumps(synthetic.rank_records(1)).encode()),
    )
    done = cli("trace", "merge", tmp_path / "run", "-o", tmp_path / "out.json.gz", "--json").json()
    events = json.loads(gzip.decompress((tmp_path / "out.json.gz").read_bytes()))
    assert (done["ranks"], done["events"], done["notes"]) == (4, 4 * 5 * 8, [])
    first = next(event for event in events if event["pid"] == 3 and event["args"]["iteration"] == 2)
    assert (first["ts"], first["cname"]) == (1000 * (360 + 2 + 120 + 2 + 11), "thread_state_running")


def test_what_is_whole_is_merged_and_the_rest_is_named(cli, synthetic, tmp_path):
    folder = "data-1-pipeline-4-tensor-1-pp/Megatron"
    rank_file(synthetic, 0, synthetic.rank_records(0), folder=folder)
    rank_file(synthetic, 1, json.dumps(synthetic.rank_records(1))[:-300], folder=folder)
    rank_file(synthetic, 2, synthetic.rank_records(2, iterations=3), folder=folder)
    done = cli("trace", "merge", (tmp_path / folder).parent, "-o", tmp_path / "out.json")
    assert "1 of 4 ranks have no file: data-0-pipeline-3-tensor-0" in done.err
    assert "pipeline-1-tensor-0.json is cut off" in done.err
    assert "only 3 of the 5 iterations are whole on data-0-pipeline-2-tensor-0" in done.err
    assert Counter(event["pid"] for event in json.loads((tmp_path / "out.json").read_text())) == {0: 40, 1: 32, 2: 24}


def test_a_failure_keeps_the_old_output_and_no_input_is_replaced(cli, synthetic, tmp_path):
    own, old = rank_file(synthetic, 0, "[{"), synthetic.write("out.json", "old")
    assert "no rank has a whole iteration" in cli("trace", "merge", own.parent, "-o", old).err
    assert "also an input" in cli("trace", "merge", own.parent, "-o", own).err
    assert (old.read_text(), own.read_text()) == ("old", "[{")
    assert "no such folder" in cli("trace", "merge", tmp_path / "absent", "-o", old).err


def test_profiles_share_a_clock_and_nothing_else(cli, synthetic, tmp_path):
    synthetic.write("run/a.json", synthetic.profile(0))
    synthetic.write("run/b.json", synthetic.profile(1, base_ns=10**18 + 5_000_000))
    for _ in range(2):  # the output of the first round is not taken for a rank
        done = cli("trace", "merge", tmp_path / "run", "-o", tmp_path / "run/all.json")
        assert (done.status, done.err) == (0, "")
    events = json.loads((tmp_path / "run/all.json").read_text())["traceEvents"]
    steps = [event for event in events if event["name"] == "ProfilerStep#3" and event["cat"] == "user_annotation"]
    assert [event["ts"] for event in steps] == [1e6, 1e6 + 5000]
    assert len({event["pid"] for event in events}) == 4
    assert len({event["id"] for event in events if event["ph"] == "s"}) == 16
    assert {"rank 0: python", "rank 1: python"} <= {event["args"]["name"] for event in events if event["ph"] == "M"}


def test_a_cut_profile_keeps_its_place_in_time(cli, synthetic, tmp_path):
    synthetic.write("run/a.json", synthetic.profile(0))
    text = json.dumps(synthetic.profile(1))
    synthetic.write("run/b.json", text[: text.index("ProfilerStep#4")].encode().replace(b"gemm", b"ge\xffm"))
    done = cli("trace", "merge", tmp_path / "run", "-o", tmp_path / "all.json")
    assert "b.json is cut off" in done.err and "only 1 of the 2 steps are on rank 1" in done.err
    events = json.loads((tmp_path / "all.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events if event["name"] == "adam"] == [1_006_000, 1_016_000, 1_006_000]


def test_a_number_that_is_not_finite_costs_nothing_else(cli, synthetic, tmp_path):
    text = json.dumps(synthetic.profile(0)).replace('"correlation": 1}', '"correlation": 1, "rate": inf}')
    done = cli("trace", "merge", synthetic.write("run/a.json", text).parent, "-o", tmp_path / "all.json")
    assert "cut off" not in done.err and (tmp_path / "all.json").read_text().count('"adam"') == 2


def test_real_profiles(cli, shared, tmp_path):
    assert "a folder of its own" in cli("trace", "merge", shared / "samples/kineto", "-o", tmp_path / "x.json").err
    for path in (shared / "samples/kineto").glob("sampled*"):
        (tmp_path / path.name).symlink_to(path)
    done = cli("trace", "merge", tmp_path, "-o", tmp_path / "all.json")
    assert "126 of 128 ranks have no file" in done.err
    events = json.loads((tmp_path / "all.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "kernel" and event["pid"] < 1000 for event in events) == 1154


@pytest.mark.parametrize("text", ["[" * 1_000_000, "[" + "9" * 5000 + "]"], ids=["deep", "long"])
def test_what_would_sink_the_parser_is_refused(cli, synthetic, tmp_path, text):
    own = rank_file(synthetic, 0, text)
    assert cli("trace", "merge", own.parent, "-o", tmp_path / "out.json").status == 2
