"""`--arg`, `--env`, and scripts that call other scripts."""

import re

import pytest

import planner
from simulator.errors import InputError

GPT = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 1000 --seq-length 256 --bf16"
RUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT} --micro-batch-size 1 --global-batch-size 64"
SPLIT = f"{RUN} --tensor-model-parallel-size $1 --pipeline-model-parallel-size ${{PP:-1}}"
MANY = """\
SIZE=$1; BATCH=$2; shift 2
TP=$1
if [ $SIZE = small ]; then LAYERS=4; WIDTH=256; elif [ $SIZE = large ]; then LAYERS=8; WIDTH=512; fi
if [ -z ${CHUNK} ]; then V=""; else V="--num-layers-per-virtual-pipeline-stage $CHUNK"; fi
torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers $LAYERS --hidden-size $WIDTH --num-attention-heads 8 --bf16 \\
  --vocab-size 1000 --seq-length $SEQ --micro-batch-size $BATCH --global-batch-size $((BATCH * 32)) \\
  --tensor-model-parallel-size $TP --pipeline-model-parallel-size 2 $V
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
        return tmp_path / name

    return write


def degrees(path, **settings):
    strategy = planner.load(path, device="h100", **settings).strategy
    return strategy.tp, strategy.pp


@pytest.mark.parametrize("env", [{"PP": 4}, "PP=4", ["PP=2", "PP=4"]])
def test_the_python_api_takes_arguments_and_environment(script, env):
    assert degrees(script(SPLIT), arg=[2], env=env) == (2, 4)


@pytest.mark.parametrize("command", ["estimate", "export", "describe"])
def test_every_command_takes_them(script, cli, command):
    device = [] if command == "describe" else ["--device", "h100"]
    arguments = ["--arg", "large", "--arg", "2", "--arg", "4", "--env", "SEQ=128"]
    done = cli(command, script(MANY), *arguments, *device)
    assert done.status == 0
    assert "taken as unset, since --env does not give them: $CHUNK" in done.err


def test_an_argument_may_look_like_one_of_our_flags(script, cli):
    path = script(f'{RUN} "$@"')
    done = cli(
        "estimate", path, "--device", "h100", "--json", "--arg", "--sequence-parallel", "--arg=--fp8-format=e4m3"
    )
    assert done.json()["job"]["precision"] == "fp8"


@pytest.mark.parametrize("env", ["PP", "=4", "P P=4", {"PP": None}])
def test_a_malformed_variable_is_refused(script, env):
    with pytest.raises(InputError, match="--env: expected"):
        degrees(script(SPLIT), env=env)


def test_many_unknowns_are_traced_to_the_few_arguments(script):
    with pytest.raises(InputError) as refusal:
        degrees(script(MANY))
    (line,) = str(refusal.value).splitlines()
    assert "come from $1 (SIZE), $2 (BATCH), $3 (TP), " in line
    assert "--arg for each" in line and "--env SEQ=VALUE" in line and "LAYERS" not in line


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("bash inner/run.sh 2", (2, 1)),
        ("PP=4 ./inner/run.sh 2", (2, 4)),
        ("PP=4\nsh -x inner/run.sh 2", (2, 1)),  # a variable that is not exported does not reach it
        ("set -a\nPP=4\nnohup bash inner/run.sh 2 > log &", (2, 4)),
        ('export PP=2\nsrun -l bash "$(dirname "$0")/inner/run.sh" 4', (4, 2)),
        ("cp inner/run.sh backup.sh\nenv PP=2 bash inner/run.sh 4", (4, 2)),
        ("source inner/run.sh 8", (8, 1)),
    ],
)
def test_a_call_to_a_script_is_followed(script, call, expected):
    script(SPLIT, "inner/run.sh")
    assert degrees(script(call)) == expected


def test_a_submitted_script_gets_its_allocation(script):
    script(f"#SBATCH --nodes=2\n{RUN.replace('torchrun', 'srun torchrun --nnodes $SLURM_NNODES')}", "job.sbatch")
    assert planner.load(script("sbatch job.sbatch"), device="h100").cluster.gpus == 16
    assert planner.load(script("sbatch -N 4 job.sbatch"), device="h100").cluster.gpus == 32


def test_arguments_that_end_the_script_are_blamed(script):
    with pytest.raises(InputError, match="with these --arg and --env it starts nothing"):
        degrees(script(f"[ $# -eq 2 ] || exit 1\n{SPLIT}"), arg=2)


def test_a_missing_script_is_named(script):
    with pytest.raises(InputError, match=r"calls other\.sh, which was not found"):
        degrees(script("bash other.sh 2"))


@pytest.mark.parametrize(
    "text",
    [
        f"{RUN} --num-experts 8 --moe-layer-freq [0]*$A+[1]*${{B:0:1}}",
        f'C="{RUN} --tensor-model-parallel-size $(cat "$F") --lr $((X / 2))"\neval $C',
        f"source $(dirname $0)/$NAME.sh\nbash $HERE/other.sh\n{RUN} --$KIND-size $N$M \\\n # --a\n --b$X 1",
        f'C="{RUN} --save $OUT ("\neval $C',
        "cat > $D/c.toml <<EOF\n[training]\nseq_len = 1$S\nEOF\ntorchrun train.py --job.config_file $D/c.toml",
        "torchrun train.py --config $ROOT/${NAME}.yaml model.tensor_model_parallel_size=$T",
        f"{RUN} --normalization RMS$N --recompute-granularity selective --recompute-modules moe $MORE",
    ],
    ids=range(7),
)
def test_no_private_marker_reaches_a_message(script, cli, text):
    done = cli("estimate", script(text), "--device", "h100")
    assert done.err
    assert not re.search("[\ue000-\uf8ff]|\\\\ue[01]", done.out + done.err)
