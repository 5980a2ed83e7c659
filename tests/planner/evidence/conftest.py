"""Writers of synthetic logs and traces. They follow the producers' formats, but no real run made any of them."""

import json
import struct
from types import SimpleNamespace

import pytest

PLAN = {
    "model": {"layers": 4, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 32768},
    "cluster": {"device": "a100", "gpus": 2},
    "job": {"seq_len": 1024, "global_batch": 2},
    "strategy": {"pp": 2, "micro_batch": 1},
}
TYPES = {"Broadcast": 0, "AllGather": 2, "AllReduce": 4, "Send": 6, "Recv": 7, "AllToAllv": 9, "GroupStart": 13}
TYPES |= {"GroupEnd": 14, "CommInitDev": 17, "CommInitAll": 19, "CommDestroy": 23, "MemAlloc": 27, "MemFree": 28}
# The offset and the format of each field, written out apart from the reader's one format string.
FIELDS = {"pid": (0, "i"), "tid": (4, "i"), "dev": (8, "i"), "time": (16, "d"), "graph": (24, "Q")}
FIELDS |= {"captured": (32, "i"), "type": (36, "i"), "op_count": (40, "Q"), "send": (48, "Q"), "recv": (56, "Q")}
FIELDS |= {"send_base": (72, "Q"), "recv_base": (80, "Q"), "send_extent": (88, "Q"), "recv_extent": (96, "Q")}
FIELDS |= {"count": (104, "Q"), "datatype": (112, "i"), "op": (116, "i"), "root": (120, "i"), "ranks": (124, "i")}
FIELDS |= {"comm": (128, "Q"), "stream": (136, "Q"), "rank": (148, "i"), "comm_id": (152, "Q")}


def record(name, **values):
    data = bytearray(160)
    defaults = {"pid": 100, "tid": 100, "time": 1.75e12, "captured": -1, "type": TYPES[name], "datatype": 7}
    for key, value in (defaults | {"ranks": 2, "comm": 0xC0, "comm_id": 77} | values).items():
        struct.pack_into("<" + FIELDS[key][1], data, FIELDS[key][0], value)
    return bytes(data)


def init(pid, rank, ranks, comm="0xc0", tail="commId 0xabc", host="n0", device=None):
    device = pid % 8 if device is None else device
    return (
        f"{host}:{pid}:{pid} [{device}] NCCL INFO ncclCommInitRank comm {comm} rank {rank} nranks {ranks} "
        f"cudaDev {device} nvmlDev {device} busId 1000 {tail} - Init COMPLETE\n"
    )


def call(pid, name, count, ranks, number=0, comm="0xc0", root=0, host="n0", **more):
    fields = {"datatype": 9, "op": 0, "send": 1 << 40, "recv": 1 << 41, "stream": 1, "tail": ""} | more
    return (
        f"{host}:{pid}:{pid} [0] NCCL INFO {name}: opCount {number:x} sendbuff {fields['send']:#x} "
        f"recvbuff {fields['recv']:#x} count {count} datatype {fields['datatype']} op {fields['op']} root {root} "
        f"comm {comm} [nranks={ranks}] stream {fields['stream']:#x}{fields['tail']}\n"
    )


def recorder_text(rank):
    context = f"context : [time : 1750000000000.5, thread : 9, device : {rank}, captured : -1, graphID : 0 ]]"

    def entry(name, count, root=0, after=""):
        return (
            f"  {name} : [opCount : 1a, sendbuff : [addr : 0x10, base : 0x10, size : 4096], "
            f"recvbuff : [addr : 0x9000, base : 0x9000, size : 8192], acc : (nil), count : {count}, datatype : 7, "
            f"op : 0, root : {root}, comm : comm_001, nranks : 2, stream : 0x5, task : 0, globalrank : {rank}, "
            f"{context}{after},\n"
        )

    counts = [[1, 2], [1, 3]] if rank == 0 else [[3, 4], [2, 4]]
    return (
        "{\n  version : 1,\n"
        f"  CommInitDev : [comm : comm_001, size : 2, uniqueID : 42, rank : {rank}, dev : {rank}, {context},\n"
        f"  MemAlloc : [returned ptr : 0xa0000, size : 1000, {context},\n"
        + entry("AllReduce", 256)
        + "  {\n"
        + entry("Send", 16, 1 - rank)
        + entry("Recv", 16, 1 - rank)
        + "  },\n"
        + entry("AlltoAllv", 0, after=f", sendcounts : {counts[0]}, sdispls : [0, 1], recvcounts : {counts[1]}")
    )


def rank_records(stage, iterations=5, forward_ms=10, backward_ms=20, step_ms=100):
    """Two micro-batches through two stages. The first iteration is three times as long."""
    records = []
    for iteration in range(iterations):
        records.append({"name": "iteration", "ph": "B", "pad_before": 2_000_000 * (iteration > 0)})
        clock = 1_000_000 * (1 + 10 * stage)
        for name, length_ms in (("forward", forward_ms), ("backward", backward_ms)):
            for micro_batch in range(2):
                records.append({"name": name, "ph": "B", "rel_ts": clock})
                clock += int(1e6 * length_ms)
                extras = {"microbatch": micro_batch, "model_chunk": 0, "pp_rank": stage}
                records.append({**extras, "name": name, "ph": "E", "rel_ts": clock})
        whole = 1_000_000 * step_ms * (1 if iteration else 3)
        records.append({"name": "iteration", "ph": "E", "rel_ts": whole, "duration_wall": whole})
    return records


def profile(rank, forward_us=1000, base_ns=10**18):
    """Two steps of 10 ms: a forward kernel, a 2 ms backward one, 1.5 ms of NCCL of which 0.5 hide, and 0.3 of Adam."""
    events = [{"ph": "M", "name": "process_name", "pid": 0, "tid": 0, "args": {"name": "python"}}]

    def add(category, name, start, length, pid=55, **args):
        events.append({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": 1, "ts": start, "dur": length})
        events[-1]["args"] = args

    for step in range(2):
        at = 1e6 + 10_000 * step
        add("user_annotation", f"ProfilerStep#{step + 3}", at, 10_000)
        add("gpu_user_annotation", f"ProfilerStep#{step + 3}", at, 7000, pid=0)
        add("cpu_op", "autograd::engine::evaluate_function: MmBackward0", at + 200, 200)
        add("user_annotation", "Optimizer.step#AdamW.step", at + 500, 100)
        work = [("gemm", 100, 1000, forward_us), ("gemm", 250, 3000, 2000), ("ncclDevKernel", 300, 4500, 1500)]
        for number, (name, launch, start, length) in enumerate([*work, ("adam", 550, 6000, 300)], 10 * step + 1):
            add("cuda_runtime", "cudaLaunchKernel", at + launch, 5, correlation=number)
            add("kernel", name, at + start, length, pid=0, correlation=number)
            events.append({"ph": "s", "cat": "ac2g", "name": "ac2g", "id": number, "pid": 55, "ts": at + launch})
    return {
        "deviceProperties": [{"name": "NVIDIA A100-SXM4-80GB", "totalGlobalMem": 85_000_000_000}],
        "distributedInfo": {"rank": rank, "world_size": 2},
        "traceEvents": events,
        "baseTimeNanoseconds": base_ns,
    }


def megatron_log(times_ms=(9000, 1300, 1000, 1010, 990), memory_ranks=(0, 1), prefix="", **changes):
    arguments = {"num_layers": 4, "hidden_size": 1024, "ffn_hidden_size": 4096, "num_attention_heads": 8}
    arguments |= {"seq_length": 1024, "max_position_embeddings": 1024, "micro_batch_size": 1, "global_batch_size": 8}
    arguments |= {"pipeline_model_parallel_size": 2, "world_size": 2, "bf16": True, "vocab_size": None} | changes
    lines = ["-" * 24 + " arguments " + "-" * 24]
    lines += [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in arguments.items()]
    lines += [
        "-" * 20 + " end of arguments " + "-" * 21,
        " > padded vocab (size: 32000) with 0 dummy tokens (new size: 32000)",
    ]
    lines += [
        f" iteration {number:8}/     100 | elapsed time per iteration (ms): {time_ms} | global batch size:     8 | "
        "number of skipped iterations:   0 |"
        for number, time_ms in enumerate(times_ms, 1)
    ]
    lines.append(
        "".join(
            f"[Rank {rank}] (after 2 iterations) memory (MB) | allocated: 100.0 | max allocated: {2048.0 + 1024 * rank}"
            " | reserved: 4096.0 | max reserved: 5120.0"
            for rank in memory_ranks
        )
    )
    return "".join(f"{prefix}{line}\n" for line in lines)


def torchtitan_log(mesh="Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]", extra=()):
    lines = [
        mesh,
        "Building llama3 8B with TransformerModelArgs(dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, "
        "vocab_size=128256, multiple_of=1024, ffn_dim_multiplier=1.3, norm_eps=1e-05)",
        "CUDA capacity: NVIDIA H100 80GB HBM3 with 79.10GiB memory",
        "\x1b[34mModel llama3 8B \x1b[31msize: 8,030,261,248 total parameters\x1b[39m",
        "Applied full activation checkpointing to the model",
        "Compiling each TransformerBlock with torch.compile",
        *extra,
        "Trainer is initialized with local batch size 2, global batch size 16, gradient accumulation steps 2, "
        "sequence length 8192, total steps 100 (warmup 2)",
    ]
    for step, rate in ((1, "512"), (10, "3,000"), (20, "4,096"), (30, "4,100"), (40, "4,000")):
        lines += [
            f"[31mstep: {step:2}  [32mloss:  7.1  [33mmemory: {40 + step / 10:.2f}GiB(50%)  [34mtps: {rate}  mfu: 9%"
        ] * 2
    lines.append("validate step: 40  loss:  7.0  memory: 70.00GiB(90.00%)  tps: 20,000")
    return "".join(f"[rank0]:[titan] 2025-01-01 00:00:00,000 - root - INFO - {line}\n" for line in lines)


def nccl_table(name="all_gather_perf", factor=0.75, operator="none", prefix=""):
    lines = [f"# Collective test starting: {name}"] * bool(name)
    lines.append("# nThread 1 nGpus 2 minBytes 0 maxBytes 1073741824 step: 2(factor)")
    lines += [
        f"#  Rank  {n} Group  0 Pid  {n + 9} on host{n // 2} device  {n % 2} [0x1b] AMD Instinct MI300X"
        for n in range(4)
    ]
    for size, time_us in ((0, 1.5), (1048576, 50.0), (1073741824, 12500.0)):
        rate = size / time_us / 1e3
        group = f"{time_us:9} {rate:7.2f} {rate * factor:7.2f}      0"
        lines.append(f"{size:12} {size // 16:12}     float  {operator}      -1 {group} {group}")
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.fixture
def synthetic(tmp_path):
    """The writers above, with `write(name, contents)` and `plan(**sections)`, which return paths."""

    def write(name, contents):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        contents = contents if isinstance(contents, str | bytes) else json.dumps(contents)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    def plan(**sections):
        return write("plan.json", {name: own | sections.get(name, {}) for name, own in PLAN.items()})

    writers = record, init, call, recorder_text, rank_records, profile, megatron_log, torchtitan_log, nccl_table
    return SimpleNamespace(write=write, plan=plan, PLAN=PLAN, **{writer.__name__: writer for writer in writers})
