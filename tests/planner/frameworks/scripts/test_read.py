from pathlib import Path

import pytest

from planner.inputs.loading import complete, gather, read_model
from simulator.errors import InputError

SCRIPTS = Path(__file__).parent / "examples"
GPT = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 1000 --seq-length 256 --bf16"
RUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT} --micro-batch-size 1"


def plan(*inputs, **overrides):
    return complete(gather(list(inputs), {"device": "h100", **overrides}))


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.sh"):
        (tmp_path / name).write_text(text + "\n")
        return tmp_path / name

    return write


def test_arrays():
    read = plan(SCRIPTS / "arrays.sh")
    m, s, job = read.model, read.strategy, read.job
    assert (m.layers, m.hidden, m.ffn_hidden, m.heads, m.kv_heads, m.vocab) == (24, 2048, 5632, 16, 4, 64000)
    assert (read.cluster.gpus, s.tp, s.pp, s.dp, s.zero, s.overlap_dp) == (32, 2, 1, 16, 1, True)
    assert (job.global_batch, job.precision, job.grad_dtype) == (128, "fp8", "bf16")
    assert any("HOSTS=4" in note and "$2=MOCK" in note for note in read.notes)


def test_strings_with_mindspeeds_flags():
    read = plan(SCRIPTS / "strings.sh")
    m, s = read.model, read.strategy
    assert (read.framework, read.cluster.gpus, read.cluster.gpus_per_node) == ("mindspeed", 64, 16)
    assert (m.layers, m.vocab, m.mtp_layers) == (14, 100352, 1)
    assert tuple(m.mla.to_dict().values())[:5] == (768, 256, 96, 32, 64)
    assert (m.moe.experts, m.moe.top_k, m.moe.expert_ffn_hidden, m.moe.shared_ffn_hidden) == (32, 4, 1024, 2048)
    assert (s.tp, s.pp, s.vpp, s.ep, s.etp, s.layers_per_stage) == (2, 4, 2, 8, 1, (1, 2, 2, 2, 2, 2, 2, 1))
    assert s.recompute_layers == (0, 1, 1, 1, 1, 1, 1, 1)  # the first stage's leading layer is an empty one
    assert read.job.optimizer_offload


def test_slurm_with_a_deepspeed_config_that_it_writes():
    read = plan(SCRIPTS / "slurm.sbatch")
    m, s, job = read.model, read.strategy, read.job
    assert (m.layers, m.hidden, m.heads, m.ffn_hidden, m.learned_positions, m.moe) == (24, 1024, 16, 4096, 2048, None)
    assert (read.cluster.gpus, read.cluster.gpus_per_node, s.tp, s.pp, s.zero) == (16, 4, 2, 2, 1)
    assert (s.recompute_layers, job.optimizer_offload, job.attention, job.precision) == ("all", True, "unfused", "fp16")


@pytest.mark.parametrize("name", ["arrays.sh", "strings.sh", "slurm.sbatch"])
def test_a_script_saved_on_windows(name, tmp_path):
    copy = tmp_path / "训练 脚本"
    copy.write_bytes(b"\xef\xbb\xbf" + (SCRIPTS / name).read_bytes().replace(b"\n", b"\r\n"))
    assert plan(copy) == plan(SCRIPTS / name)


@pytest.mark.parametrize(
    ("text", "key", "cause"),
    [
        (f"{RUN} --tensor-model-parallel-size $1", "strategy.tp", "$1"),
        (f"TP=$(cat tp.txt)\n{RUN} --tensor-model-parallel-size=$((TP * 2))", "strategy.tp", "cat tp.txt"),
        (f"{RUN} --global-batch-size $((N * 4))", "job.global_batch", "$N"),
        (f'if [ "$FP8" = 1 ]; then X="--fp8-format hybrid"; fi\n{RUN} $X', "job.precision", "$FP8"),
        (
            f"if [ -f a ]; then if [ -f b ]; then X=--sequence-parallel; fi; fi\n{RUN} $X",
            "strategy.sequence_parallel",
            "-f b",
        ),
        (f"case $1 in a) L=4;; b) L=6;; *) exit 1;; esac\n{RUN} --num-layers $L", "model.layers", "case $1"),
        (f"for m in 1 2; do {RUN} --micro-batch-size $m; done", "strategy.micro_batch", "differs"),
        (RUN.replace("8", "$(nvidia-smi -L | wc -l)", 1), "cluster.gpus", "nvidia-smi"),
        (RUN.replace("8", "8 --nnodes 1:4", 1), "cluster.gpus", "1:4"),
        (f"{RUN} --tensor-model-parallel-size 8 --pipeline-model-parallel-size 4", "cluster.gpus", "multiple of 32"),
        (RUN.replace("--vocab-size 1000", "--tokenizer-model t.model"), "model.vocab", "tokenizer"),
    ],
)
def test_what_only_running_would_give_is_unknown(script, text, key, cause):
    unknown = gather(script(text), {}).unknown
    assert list(unknown) == [key]
    assert cause in unknown[key]
    cure = "--model" if key.startswith("model") else "--" + key.split(".")[1].replace("_", "-")
    with pytest.raises(InputError, match=f"give (--vocab, or )?{cure}"):
        plan(script(text))


@pytest.mark.parametrize(
    "text",
    [
        'if [ $# -lt 2 ]; then echo usage; exit 1; fi\n[ -d "$1" ] || exit 1\nif [ ! -f x ]; then exit 2; fi\n{}',
        'if [ "$RANK" = 0 ]; then LOG="--wandb-project p"; fi\n{} $LOG "$@"',
        "while [[ $# -gt 0 ]]; do case $1 in --tp) T=$2; shift 2;; *) exit 1;; esac; done\n{}",
        "while true; do {} && break; sleep 5; done",
        'main() {{\n {}\n}}\nmain "$@"',
        'cmd="{}"\necho "$cmd"\neval $cmd',
        'srun --container-image=x.sqsh sh -c "cd /work; {}"',
        'for host in $(cat hosts); do ssh $host "cd /work && nohup {} > log 2>&1 &"; done',
        "docker run --rm image bash -lc '{}'",
        "python convert.py --num-layers 2\nif command -v numactl; then numactl -l {0}; else {0}; fi",
        "ray job submit --address=a --no-wait -- {}",
        "nsys profile --stats {}",
        "sbatch <<EOF\n#!/bin/bash\n{}\nEOF",
        "source /opt/missing/set_env.sh\nCUDA_VISIBLE_DEVICES=0,1 exec {}",
        "\n".join(f"if [ -d d{n} ]; then mkdir x; fi" for n in range(40)) + "\n{}",
    ],
)
def test_the_launch_is_found_however_it_is_wrapped(script, text):
    read, plain = plan(script(text.format(RUN))), plan(script(RUN, "plain.sh"))
    assert read.replace(notes=()) == plain.replace(notes=())


@pytest.mark.parametrize(
    ("start", "gpus", "per_node"),
    [
        ("torchrun --nnodes=3 --nproc-per-node=4", 12, 4),
        ("torchrun --standalone --nproc_per_node 2", 2, 2),
        ("deepspeed --num_nodes 2 --num_gpus 8", 16, 8),
        ("mpirun -np 24 python", 24, 8),
        ("srun -N2 --ntasks-per-node=4 python -u", 8, 4),
        ("#SBATCH --nodes=6\n#SBATCH --ntasks-per-node=8\nsrun -l python", 48, 8),
        ("#SBATCH --nodes 2 --gpus-per-node=4\nsrun torchrun --nnodes ${SLURM_NNODES:-1} --nproc_per_node gpu", 8, 4),
    ],
)
def test_the_number_of_gpus(script, start, gpus, per_node):
    cluster = plan(script(f"{start} pretrain_gpt.py {GPT} --micro-batch-size 1")).cluster
    assert (cluster.gpus, cluster.gpus_per_node) == (gpus, per_node)


def test_a_flag_settles_all_that_follows_from_it(script):
    path = script(
        f"{RUN} --num-experts 4 --tensor-model-parallel-size $1 --pipeline-model-parallel-size $2 --num-layer-list 3,5"
    )
    s = plan(path, tp="4", pp="2").strategy
    assert (s.tp, s.etp, s.vpp, s.layers_per_stage) == (4, 4, 1, (3, 5))
    assert read_model(gather(path, {})).layers == 8


def test_flags_that_a_comment_cuts_off_are_reported(script):
    read = plan(script(f"{RUN} \\\n  # --swiglu \\\n  --tensor-model-parallel-size 2 $EXTRA_ARGS"))
    assert read.strategy.tp == 1
    assert any("line 3" in note and "never reach" in note for note in read.notes)
    assert any("$EXTRA_ARGS may hold more flags" in note for note in plan(script(f"{RUN} $EXTRA_ARGS")).notes)


def test_a_sourced_file_is_followed(script):
    script("TP=4", "sizes.sh")
    assert plan(script(f'source "$(dirname "$0")/sizes.sh"\n{RUN} --tensor-model-parallel-size $TP')).strategy.tp == 4


def test_overrides_are_laid_over_the_config_that_a_script_names(script):
    script(
        "model: {model_id: x}\ndata: {cutoff_len: 2048}\nparallel: {recompute: true}\ntraining: {lr: 1e-05}",
        "fsdp.yaml",
    )
    text = "torchrun --nnodes 2 --nproc_per_node 16 train.py examples/fsdp.yaml --parallel.fsdp_size 16 "
    read = plan(script(text + "--parallel.ep_size 2 --training.per_device_train_batch_size 3"), model="qwen3-30b-a3b")
    s = read.strategy
    assert (s.dp, s.zero, s.zero_group, s.ep, s.micro_batch, read.job.global_batch) == (32, 3, 16, 2, 3, 96)


def test_nothing_is_run(script, tmp_path):
    plan(script(f"touch {tmp_path}/a\nX=$(touch {tmp_path}/b)\necho hi > {tmp_path}/c\n{RUN}"))
    assert [path.name for path in tmp_path.iterdir()] == ["train.sh"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a=xx\n" + 'a="$a$a"\n' * 60, "limit"),
        ("a=(x x)\n" + 'a+=("${a[@]}")\n' * 60, "limit"),
        ("f() { f; f; }; f", "too deeply"),
        ("source train.sh\nbash train.sh", "no command"),
        ("a=" + "$(echo " * 3000 + ")" * 3000, "too deeply"),
        ("for a in {1..999}; do for b in {1..999}; do x=1; done; done", "limit"),
        ("# x\n" * 100_000, "limit"),
        (f'X="--a 1\n{RUN}', "cannot be read as shell"),
        ("a | " * 6000, "limit"),
        (f"if [ -f x ]; then\n{RUN}", "cannot be read as shell"),
        ("echo " + "{a,b}" * 40, "limit"),
        ("echo " + "$(( $(" * 25 + "x" + ") )" * 25 + " )" * 25, "no command"),
        ("echo hello", "no command"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_scripts_are_refused(script, text, message):
    with pytest.raises(InputError, match=message):
        gather(script(text), {})


@pytest.mark.parametrize("formula", ["9**9**9**9", "1<<99999999999", "1/0", "x", "(" * 400 + "1" + ")" * 400])
def test_arithmetic_that_fails_is_unknown(script, formula):
    assert "job.global_batch" in gather(script(f"x=x+x\n{RUN} --global-batch-size $(({formula}))"), {}).unknown


def test_a_script_that_asks_the_cluster_for_its_size():
    assert list(gather(SCRIPTS / "generated_config.sh", {}).unknown) == ["cluster.gpus"]
    read = plan(SCRIPTS / "generated_config.sh", gpus=16)
    m, s = read.model, read.strategy
    assert (m.layers, m.kv_heads, m.moe, read.job.attention) == (24, 4, None, "flash")
    assert (s.tp, s.dp, s.micro_batch, s.zero, s.sequence_parallel) == (2, 8, 4, 2, True)
    assert any("DeepSpeed config was not found" in note for note in read.notes)


def test_recompute_that_differs_by_node(script):
    text = "if [ $NODE_RANK -lt 1 ]; then N=3; else N=1; fi\n" + RUN.replace("8", "8 --nnodes 2", 1)
    text += " --pipeline-model-parallel-size 2 --recompute-granularity full --recompute-method block"
    assert plan(script(text + " --recompute-num-layers $N")).strategy.recompute_layers == (3, 1)


def test_a_syntax_error_is_not_blamed_on_a_sound_line(script):
    text = (
        (Path(__file__).parent / "examples/slurm.sbatch").read_text().replace("exit 1 ;;", "exit 1 ;; Gië Véfä-Reçmärö")
    )
    with pytest.raises(InputError, match="from line 11 on cannot be read as shell"):
        plan(script(text))


def test_a_saved_plan_shows_each_note_once(cli, tmp_path):
    (path := tmp_path / "train.sh").write_text(f"{RUN} --fp32-residual-connection")
    for number in range(3):
        done = cli("estimate", path, "--device", "h100", "-o", path := tmp_path / f"{number}.yaml")
        assert done.err.count("--fp32-residual-connection") == 1


@pytest.mark.parametrize("rest", ["", '"$@"', "$EXTRA_FLAGS"])
def test_tyros_negation_turns_a_configs_switch_off(tmp_path, rest):
    config = '[model]\nname = "llama3"\nflavor = "8B"\n[training]\nseq_len = 2048\n[compile]\nenable = true\n'
    (tmp_path / "titan.toml").write_text(config)
    launch = "torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file titan.toml"
    (tmp_path / "run.sh").write_text(f"{launch} --compile.no-enable {rest}\n")
    read = plan(tmp_path / "run.sh")
    assert not read.job.compile
    assert not any("no_enable" in note for note in read.notes)
