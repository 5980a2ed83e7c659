import gzip
import json
import struct

import pytest

from planner.evidence.replay.job import read_job
from planner.evidence.replay.matching import Matching
from planner.evidence.replay.script import benchmarks, script_for

MIB = 2**20


@pytest.fixture
def replay(cli, synthetic):
    def run(lines, *flags):
        done = cli("replay", synthetic.write("job.log", "".join(lines)), *flags, "--json")
        assert done.status == 0, done.err
        return done.json()

    return run


def traffic(found, number=0):
    return {row["kind"]: (row["calls"], row["size_bytes"]) for row in found["communicators"][number]["traffic"]}


def members(found):
    return sorted(list(own["devices"].values()) for own in found["communicators"])


def world(synthetic, size=2):
    return [synthetic.init(rank, rank, size) for rank in range(size)]


def test_the_real_excerpts(cli, shared):
    folder = shared / "samples/nccl-debug"
    found = cli("replay", folder / "rccl_1proc_8gpu_excerpt.txt", "--json").json()
    assert (found["calls"], members(found), found["mismatches"]) == (8, [list(range(8))], [])
    assert traffic(found) == {"all_reduce": (1, 512 * MIB)}
    assert {device["peak_buffer_bytes"] for device in found["devices"]} == {512 * MIB}
    found = cli("replay", folder / "rccl_8proc_excerpt.txt", "--json").json()
    assert (found["calls"], list(found["communicators"][0]["devices"])) == (4, ["0", "2", "5"])
    assert "(2 cut or garbled)" in cli("replay", folder / "rccl_acc_field_truncated_lines.txt").err
    found = cli("replay", shared / "samples/rccl-recorder/readme_example_v0.json.txt", "--json").json()
    assert (found["calls"], found["setup_calls"], len(found["devices"]), found["skipped_lines"]) == (0, 18, 4, 0)


def test_sizes_are_as_nccl_tests_counts_them(replay, synthetic):
    names = ("AllReduce", "AllGather", "ReduceScatter", "AlltoAll", "Broadcast")
    found = replay(world(synthetic, 4) + [synthetic.call(r, name, 100, 4) for name in names for r in range(4)])
    sizes = {"all_reduce": 200, "all_gather": 800, "reduce_scatter": 800, "all_to_all": 800, "broadcast": 200}
    assert traffic(found) == {kind: (1, size) for kind, size in sizes.items()}
    assert (found["time_s"], found["mismatches"], found["notes"]) == (None, [], [])


def test_prefixes_shared_lines_cut_lines_and_gzip(cli, synthetic):
    calls = [synthetic.call(rank, "AllReduce", 8, 2, tail=f" task 0 globalrank {rank}") for rank in range(2)]
    text = "".join(f"[1,0]<stdout>:{line}" for line in world(synthetic)) + "0: " + calls[0] + "loss 3.2" + calls[1]
    text += calls[0].rstrip() + calls[1] + calls[0][:120] + "\n"
    found = cli("replay", synthetic.write("log", gzip.compress(text.replace("\n", "\r\n").encode())), "--json").json()
    assert (traffic(found), len(found["devices"])) == ({"all_reduce": (2, 32)}, 2)
    assert (found["skipped_lines"], found["mismatches"]) == (1, [])


def test_splits_are_joined_by_parent_colour_and_count(replay, synthetic):
    lines = world(synthetic, 4)
    for rank in range(4):
        lines.append(synthetic.init(rank, rank % 2, 2, "0xa", f"parent 0xc0 splitCount 1 color {rank // 2} key 0"))
        lines.append(synthetic.init(rank, rank // 2, 2, "0xb", f"parent 0xc0 splitCount 2 color {rank % 2} key 0"))
    found = replay(lines)
    assert (members(found), found["notes"]) == ([[0, 1], [0, 1, 2, 3], [0, 2], [1, 3], [2, 3]], [])


def test_a_grid_without_ids_is_inferred_and_says_so(replay, synthetic):
    lines = []
    for rank in range(4):
        lines.append(synthetic.call(rank, "AllGather", 8, 2, comm="0xa", tail=f" task 0 globalrank {rank % 2}"))
        lines.append(synthetic.call(rank, "AllReduce", 9, 2, comm="0xb", tail=f" task 0 globalrank {rank // 2}"))
    found = replay(lines)
    assert (members(found), found["mismatches"]) == ([[0, 1], [0, 2], [1, 3], [2, 3]], [])
    assert all(own["inferred"] for own in found["communicators"]) and "inferred" in found["notes"][0]


def test_a_pointer_that_is_used_again_is_another_communicator(replay, synthetic):
    lines = []
    for identity in ("commId 0x1", "commId 0x2"):
        for rank in range(2):
            lines += synthetic.init(rank, rank, 2, tail=identity), synthetic.call(rank, "AllReduce", 8, 2)
            lines.append(synthetic.init(rank, rank, 2, tail="").replace("Init", "Destroy"))
    assert members(replay(lines)) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    "odd", [{"count": 9}, {"name": "AllGather"}, {"datatype": 7}, {"op": 2}, {"name": "Broadcast", "root": 1}]
)
def test_a_call_that_differs_is_located(replay, synthetic, odd):
    usual = {"name": "Broadcast" if "root" in odd else "AllReduce", "count": 8, "ranks": 4}
    lines = [synthetic.call(r, **usual | (odd if (n, r) == (2, 3) else {})) for n in range(5) for r in range(4)]
    (mismatch,) = replay(world(synthetic, 4) + lines)["mismatches"]
    assert (mismatch["problem"], mismatch["position"]) == ("differs", 3)
    assert [side["ranks"] for side in mismatch["sides"]] == [[0, 1, 2], [3]]


def test_a_rank_that_stops_is_named(cli, synthetic):
    lines = world(synthetic) + [synthetic.call(rank, "AllReduce", 8, 2) for rank in (0, 1, 0)]
    text = cli("replay", synthetic.write("job.log", "".join(lines))).out
    assert "Call 2 of communicator 0 is missing" in text and "rank 1 (n0:1 device 1): no such call" in text


def test_absent_and_silent_ranks_are_named(replay, synthetic):
    lines = [synthetic.init(rank, rank, 4) for rank in range(3)] + [synthetic.call(r, "Reduce", 8, 4) for r in (0, 1)]
    absent, silent = replay(lines)["notes"]
    assert "no log of rank 3" in absent and "no call is logged by n0:2 device 2" in silent


def test_logs_that_begin_at_different_calls_are_lined_up(replay, synthetic):
    lines = [
        synthetic.call(rank, "AllReduce", number, 2, number, tail=f" task 0 globalrank {rank}")
        for rank in range(2)
        for number in range(5 + 2 * rank, 10)
    ]
    assert replay(lines)["mismatches"] == []


def test_messages_must_have_one_size(replay, synthetic):
    lines = [synthetic.call(0, "Send", 8, 2, root=1), synthetic.call(1, "Recv", 9, 2, root=0)]
    assert [own["problem"] for own in replay(world(synthetic) + lines)["mismatches"]] == ["differs"]


@pytest.mark.parametrize(("numbers", "problems"), [((1, 1), []), ((1, 2), ["order"])])
def test_two_sends_hang_unless_grouped_with_their_receives(replay, synthetic, numbers, problems):
    pairs = list(zip(("Send", "Recv"), numbers, strict=True))
    lines = [synthetic.call(rank, name, 8, 2, number, root=1 - rank) for rank in range(2) for name, number in pairs]
    assert [own["problem"] for own in replay(world(synthetic) + lines)["mismatches"]] == problems


@pytest.mark.parametrize(("stream", "problems"), [(2, []), (1, ["order"])])
def test_crossed_communicators_hang_on_one_stream(replay, synthetic, stream, problems):
    lines = world(synthetic) + [synthetic.init(rank, rank, 2, "0xb", "commId 0xb") for rank in range(2)]
    both = [{"comm": "0xc0"}, {"comm": "0xb", "stream": stream}]
    lines += [synthetic.call(r, "AllReduce", 8, 2, **own) for r in range(2) for own in both[:: 1 - 2 * r]]
    assert [own["problem"] for own in replay(lines)["mismatches"]] == problems


def test_sends_to_every_rank_are_an_all_to_all(replay, synthetic):
    calls = [(r, name, peer) for r in range(4) for peer in range(4) for name in ("Send", "Recv")]
    found = replay(world(synthetic, 4) + [synthetic.call(r, name, 50, 4, 7, root=peer) for r, name, peer in calls])
    assert (traffic(found), found["groups"], found["mismatches"]) == ({"all_to_all": (1, 400)}, 4, [])


def test_a_call_waits_for_its_last_rank_and_the_trace_shows_it(replay, synthetic, tmp_path):
    lines = world(synthetic, 3) + [synthetic.init(rank, rank, 2, "0xb", "commId 0xb") for rank in range(2)]
    lines += [synthetic.call(rank, "AllGather", MIB, 2, comm="0xb") for rank in range(2)]
    lines += [synthetic.call(rank, "AllReduce", MIB, 3) for rank in range(3)]
    found = replay(lines, "--device", "a100", "-o", tmp_path / "trace.json")
    second_s, first_s = (own["traffic"][0]["time_s"] for own in found["communicators"])
    assert found["time_s"] == pytest.approx(first_s + second_s)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    starts_us = [event["ts"] for event in events if event["name"] == "all_reduce"]
    assert starts_us == pytest.approx([1e6 * first_s] * 3, abs=1e-3)


def test_the_cluster_decides_the_time(replay, synthetic):
    def time_s(hosts, *flags):
        lines = [synthetic.init(rank, rank, 2, host=hosts[rank]) for rank in range(2)]
        lines += [synthetic.call(rank, "AllReduce", 10**9 // 2, 2, host=hosts[rank]) for rank in range(2)]
        return replay(lines, "--device", "a100", "--inter-node-gbit-per-gpu", 80, *flags)["time_s"]

    assert 0.05 < time_s("ab") < 0.3  # a gigabyte at 10 GB/s, times a fitted efficiency
    assert time_s("aa") < 0.02
    assert (time_s("aa", "--gpus-per-node", 1), time_s("ab", "--gpus-per-node", 8)) == (time_s("ab"), time_s("aa"))


def test_buffers_live_from_their_first_use_to_their_last(replay, synthetic):
    def reduce(address, size):
        return synthetic.call(0, "AllReduce", size // 2, 1, send=address, recv=address)

    lines = [reduce(0x1000, 100), reduce(0x5000, 300), reduce(0x1000, 100), reduce(0x9000, 350)]
    lines.append(synthetic.call(0, "AllGather", 25, 1, send=0x9010, recv=0x9010))  # within the last one
    assert replay(lines)["devices"][0]["peak_buffer_bytes"] == 400


def binary_job(synthetic):
    for rank in range(2):

        def record(name, rank=rank, **values):
            return synthetic.record(name, **{"pid": 100 + rank, "rank": rank, "dev": rank, **values})

        counts = [[1, 2], [1, 3]] if rank == 0 else [[3, 4], [2, 4]]
        records = [
            record("CommInitAll", root=2, send=1) + struct.pack("<2i", 0, 1),
            record("CommInitDev", root=rank),
            record("MemAlloc", recv=0xA000, count=5000, datatype=-7),
            record("AllReduce", count=10, send_base=0xA000, send_extent=5000, recv_base=0xB000, recv_extent=700),
            record("MemFree", recv=0xA000),
            *[record("AllGather", count=5, captured=1, graph=3)] * 2,
            *[record("AllGather", count=5, captured=0, graph=3, recv_base=0xC000, recv_extent=5600)] * 6,
            record("AllToAllv") + struct.pack("<8Q", *counts[0], 0, 0, *counts[1], 0, 0),
            record("GroupStart", pid=-1, tid=-1, time=-1),
            record("Send", count=4, root=1 - rank),
            record("Recv", count=4, root=1 - rank),
            record("GroupEnd"),
            record("CommDestroy"),
        ]
        path = synthetic.write(f"logs/job.{100 + rank}.n{rank}.bin", b"".join(records))
    return path


def test_binary_recordings(cli, synthetic):
    found = cli("replay", binary_job(synthetic).parent, "--json").json()
    expected = {"all_reduce": (1, 40), "all_gather": (6, 240), "all_to_all": (1, 20), "send": (1, 16), "recv": (1, 16)}
    assert (traffic(found), found["communicators"][0]["nodes"], found["mismatches"]) == (expected, 2, [])
    assert (found["graph_launches"], found["groups"], found["devices"][0]["peak_buffer_bytes"]) == (6, 2, 5700)


def test_a_cut_recording_keeps_its_whole_records(cli, synthetic):
    path = binary_job(synthetic)
    path.write_bytes(path.read_bytes()[:-50])
    found = cli("replay", path.parent, "--json").json()
    assert (found["calls"], found["skipped_lines"], found["mismatches"]) == (20, 1, [])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"type": 99}, "call type"), ({"time": 5.0}, "time"), ({"ranks": 0}, "rank count"), ({"pid": 7}, "pid")],
)
def test_a_senseless_record_is_refused(cli, synthetic, fields, cause):
    done = cli(
        "replay", synthetic.write("log", synthetic.record("AllReduce") + synthetic.record("AllReduce", **fields))
    )
    assert done.status == 2 and f"the {cause} of record 2 makes no sense" in done.err


def test_text_recordings(cli, synthetic):
    paths = [synthetic.write(f"job.{rank + 1}.n0.json", synthetic.recorder_text(rank)) for rank in range(2)]
    found = cli("replay", *paths, paths[0], "--json").json()
    expected = {"all_reduce": (1, 1024), "all_to_all": (1, 20), "send": (1, 64), "recv": (1, 64)}
    assert (traffic(found), found["groups"], found["mismatches"], found["notes"]) == (expected, 2, [], [])
    assert found["devices"][1] == {"name": "n0:2 device 1", "peak_buffer_bytes": 4096 + 8192 + 1000, "time_s": None}
    paths[1].write_text(synthetic.recorder_text(1).replace("recvcounts : [2, 4]", "recvcounts : [5, 4]"))
    assert [own["position"] for own in cli("replay", *paths, "--json").json()["mismatches"]] == [2]


def megatron_step(synthetic, rank):
    """tp 2 x dp 2 without sequence parallelism, as Shoeybi et al. 2019 count it, with a distributed optimizer."""
    layers, hidden, ffn, vocab, tokens = 4, 1024, 4096, 32768, 1024
    weights = (layers * (4 * hidden**2 + 3 * hidden * ffn) + 2 * vocab * hidden) // 2 + (2 * layers + 1) * hidden
    return [
        *[synthetic.call(rank, "AllReduce", tokens * hidden, 2, comm="0xa")] * (4 * layers + 2),
        synthetic.call(rank, "ReduceScatter", weights // 2, 2, comm="0xb", datatype=7),
        synthetic.call(rank, "AllGather", weights // 2, 2, comm="0xb"),
    ]


def test_traffic_against_the_plan(replay, synthetic):
    lines = []
    for rank in range(4):
        lines.append(synthetic.init(rank, rank % 2, 2, "0xa", f"commId 0xa{rank // 2}"))
        lines.append(synthetic.init(rank, rank // 2, 2, "0xb", f"commId 0xb{rank % 2}"))
        lines += megatron_step(synthetic, rank) * 3
    plan = ["--plan", synthetic.plan(cluster={"gpus": 4}, strategy={"pp": 1, "tp": 2, "sequence_parallel": False})]
    check = replay(lines, *plan)["plan_check"]
    assert (check["steps"], check["agrees"], len(check["rows"])) == (3, True, 3)
    assert all(row["logged_bytes"] == pytest.approx(row["expected_bytes"], rel=1e-3) for row in check["rows"])

    def verdicts(*flags):
        return {row["kind"]: row["verdict"] for row in replay(lines, *plan, "--steps", 3, *flags)["plan_check"]["rows"]}

    assert verdicts("--grad-dtype", "bf16") == {
        "all_reduce": "agrees",
        "all_gather": "agrees",
        "reduce_scatter": "differs",
    }
    assert verdicts("--zero", 0)["reduce_scatter"] == "unexpected"
    assert verdicts("--recompute-layers", "all")["all_reduce"] == "differs"


def test_pipeline_traffic_against_the_plan(replay, synthetic):
    lines = world(synthetic)
    for number, (sender, name) in enumerate([(0, "Send"), (1, "Send")] * 2):
        lines.append(synthetic.call(sender, name, 1024 * 1024, 2, number, root=1 - sender))
        lines.append(synthetic.call(1 - sender, "Recv", 1024 * 1024, 2, number, root=sender))
    (row,) = replay(lines, "--plan", synthetic.plan(), "--steps", 1)["plan_check"]["rows"]
    assert (row["kind"], row["logged_bytes"], row["expected_bytes"]) == ("send", 4 * MIB, 4 * MIB)


def test_a_script_leaves_out_what_would_hang(synthetic):
    lines = world(synthetic) + [synthetic.call(rank, "AllGather", 8, 2) for rank in (0, 1, 0)]
    lines += [synthetic.call(r, name, 4, 2, 1, root=1 - r) for r in range(2) for name in ("Send", "Recv")]
    job = read_job([synthetic.write("job.log", "".join(lines))])
    matching = Matching(job)
    for worker in job.workers:
        script = script_for(job, matching, worker)
        kinds = [sorted(issued.call.kind for issued in script.batches[index]) for index in script.order]
        assert (kinds, script.calls) == ([["all_gather"], ["recv", "send"]], 6)
    assert [(own.kind, own.size_bytes) for own in benchmarks(job, matching)] == [("all_gather", 32), ("send_recv", 8)]


def test_misuse_is_explained(cli, synthetic, monkeypatch, tmp_path):
    log = synthetic.write("job.log", "".join(world(synthetic)))
    monkeypatch.delenv("RANK", raising=False)
    assert "under torchrun" in cli("replay", log, "--execute").err
    assert "give --device" in cli("replay", log, "-o", tmp_path / "trace.json").err
    assert "also an input" in cli("replay", log, "--device", "a100", "-o", log).err
    assert "NCCL_DEBUG_SUBSYS" in cli("replay", synthetic.write("other.log", "hello")).err
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "of 2 devices, but torchrun started 3" in cli("replay", log, "--execute").err


@pytest.mark.parametrize("peer", [0, 1])
def test_one_ranks_log_cannot_mismatch_itself(replay, synthetic, peer):
    found = replay([synthetic.call(9, "Send", 16, 2, number, root=peer) for number in range(2)])
    assert found["mismatches"] == [] and list(found["communicators"][0]["devices"]) == [str(1 - peer)]
