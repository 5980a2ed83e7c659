"""`apply` on launch scripts. Real bash judges the result, with a stand-in for the launcher."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import planner
from planner.frameworks.apply import apply
from planner.frameworks.editing.dialect import ABSENT
from simulator.errors import InputError

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
EXAMPLES = Path(__file__).parents[1] / "scripts/examples"
GPT = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 1000 --seq-length 256 --bf16"
RUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {GPT} --micro-batch-size 1 --global-batch-size 64"
TP = "--tensor-model-parallel-size"
PP = "--pipeline-model-parallel-size"
LAYOUT = "--pipeline-model-parallel-layout"
QUEUES = "export CUDA_DEVICE_MAX_CONNECTIONS=1\n"
STAND_IN = """#!/bin/bash
printf '%s\\n' "$@" "--queues" "$CUDA_DEVICE_MAX_CONNECTIONS" > "$SEEN"
"""
SRUN = """#!/bin/bash
while [[ $1 == -* ]]; do shift; [[ $1 == [0-9]* ]] && shift; done
exec "$@"
"""


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.sh"):
        (tmp_path / name).write_text(text + "\n")
        return tmp_path / name

    return write


def planned(path, **settings):
    return planner.estimate(path, device="h100", **settings)


def edited(path, **settings):
    return apply(planned(path, **settings), path).text


def by_bash(path, *arguments, **environment):
    """Each flag that the launcher gets, with its values."""
    tools = path.parent / "bin"
    tools.mkdir(exist_ok=True)
    for name in ("torchrun", "python", "deepspeed", "srun"):
        (tools / name).write_text(SRUN if name == "srun" else STAND_IN)
        (tools / name).chmod(0o755)
    seen = tools / "seen"
    seen.unlink(missing_ok=True)
    environment |= {"PATH": f"{tools}:/usr/bin:/bin", "SEEN": str(seen)}
    subprocess.run(["bash", path.name, *arguments], cwd=path.parent, env=environment, capture_output=True)
    flags = {}
    values = []
    for word in seen.read_text().splitlines():
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            assert flag not in flags
            flags[flag] = values
        else:
            values.append(word)
    return flags


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"{RUN} {TP} 2 # two", f"{RUN} {TP} 4 # two"),
        (f"{RUN} {TP}=2", f"{RUN} {TP}=4"),
        (f'TP="2"  # two\n{RUN} {TP} "${{TP}}"', f'TP="4"  # two\n{RUN} {TP} "${{TP}}"'),
        (f"TP=1\nTP=2\nT=$TP\n{RUN} {TP} $T", f"TP=1\nTP=4\nT=$TP\n{RUN} {TP} $T"),
        (f"TP=${{TP:-2}}\n{RUN} {TP} $TP", f"TP=${{TP:-4}}\n{RUN} {TP} $TP"),
        (f"TP=$((1 + 1))\n{RUN} {TP} $TP", f"TP=4\n{RUN} {TP} $TP"),
        (f'A=("{TP} 2")\n{RUN} ${{A[@]}}', f'A=("{TP} 4")\n{RUN} ${{A[@]}}'),
        (f"go() {{ {RUN} {TP} $1; }}\ngo 2", f"go() {{ {RUN} {TP} $1; }}\ngo 4"),
        (f'T=2\nC="{RUN} {TP} \\$T"\neval $C', f'T=4\nC="{RUN} {TP} \\$T"\neval $C'),
        (
            f"S=b\ncase $S in a) T=2;; b) T=2;; esac\n{RUN} {TP} $T",
            f"S=b\ncase $S in a) T=2;; b) T=4;; esac\n{RUN} {TP} $T",
        ),
        (
            f"if command -v numactl; then {RUN} {TP} 2; else {RUN} {TP} 2; fi",
            f"if command -v numactl; then {RUN} {TP} 4; else {RUN} {TP} 4; fi",
        ),
        # A variable that feeds another value, or says what is loaded, is not the place.
        (f"N=2\n{RUN} {TP} $N --num-workers $N", f"N=2\n{RUN} {TP} 4 --num-workers $N"),
        (f"N=2\n{RUN} {TP} $N --load run/tp$N", f"N=2\n{RUN} {TP} 4 --load run/tp$N"),
        (f"N=2\n{RUN} {TP} $N --wandb-exp-name tp$N", f"N=4\n{RUN} {TP} $N --wandb-exp-name tp$N"),
    ],
    ids=lambda text: text.replace(RUN, "RUN").replace(TP, "--tp")[:40],
)
def test_a_value_is_changed_where_it_is_written(script, before, after):
    path = script(QUEUES + before)
    text = edited(path, tp=4, sequence_parallel=False)
    assert text == QUEUES + after + "\n"
    assert by_bash(script(text))[TP] == ["4"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("RUN --a 1 \\\n  FLAG \\\n  --b 2", "RUN --a 1 \\\n  --b 2"),
        ("RUN --a 1 \\\n  FLAG\necho done", "RUN --a 1\necho done"),
        ("RUN FLAG > log", "RUN > log"),
        ("A=(\n  --a 1  # one\n  FLAG\n)\nRUN ${A[@]}", "A=(\n  --a 1  # one\n)\nRUN ${A[@]}"),
        ('A=(--a "FLAG")\nRUN ${A[@]}', "A=(--a)\nRUN ${A[@]}"),
        ('A=" \\\n  --a 1 \\\n  FLAG"\nRUN $A', 'A=" \\\n  --a 1"\nRUN $A'),
        ('A="FLAG"\nRUN $A', 'A=""\nRUN $A'),
        ('A=--a\nA="$A FLAG"\nRUN $A', "A=--a\nRUN $A"),
        ("A=()\nif true; then\n  A+=(FLAG)\nfi\nRUN ${A[@]}", "A=()\nif true; then\n  A+=()\nfi\nRUN ${A[@]}"),
        ("RUN FLAG $PROFILING", "RUN $PROFILING"),
        ("RUN FLAG --a FLAG $EXTRA_ARGS", "RUN --a $EXTRA_ARGS"),
    ],
)
@pytest.mark.parametrize("flag", ["--recompute-activations", "--recompute-granularity selective"])
def test_a_flag_leaves_no_trace(script, before, after, flag):
    path = script(before.replace("FLAG", flag).replace("RUN", RUN))
    assert edited(path, recompute_modules="none") == after.replace("RUN", RUN) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{RUN} {PP} 2",
        f'A="{PP} 2"\n{RUN} $A',
        f'A="\n  {PP} 2 \\\n  --lr 1 \\\n"\n{RUN} $A',
        f'A=(\n  {PP} 2 # two\n)\n{RUN} "${{A[@]}}"',
        f'CMD="{RUN} \\\n  {PP} 2"\necho $CMD\neval $CMD',
        f"srun -l bash -c '{RUN} {PP} 2'",
        f'export CMD="{RUN} {PP} 2"\nsrun -l bash -c "$CMD"',
        f"export CMD='{RUN} {PP} 2'\nsrun -l bash -c '$CMD'",
        f'read -r -d "" A <<EOF\n{PP} 2\n--lr 1\nEOF\n{RUN} $A',
        f'L="Et*4|t*4L"\n{RUN} {PP} 2 {LAYOUT} "$L"',
        f"{RUN} {PP} 2 {LAYOUT} Et\\*4\\|t\\*4L",
    ],
    ids=range(11),
)
def test_a_layout_reaches_the_program_as_one_word(script, text):
    path = script(text)
    before = by_bash(path)
    after = by_bash(script(edited(path, pp=4, layers_per_stage="1,3,2,2")))
    assert after == before | {PP: ["4"], LAYOUT: ["Et|t*3|t*2|t*2L"]}


def test_a_new_flag_never_parts_another_from_its_unknown_value(script):
    path = script("source ./model.sh\n$S --optimizer $OPTIMIZER")
    script(f'S="{RUN}"', "model.sh")
    text = apply(planned(path, env="OPTIMIZER=adam", pp=2), path, path.with_name("new.sh")).text
    assert "--optimizer $OPTIMIZER" in text


def test_new_flags_take_the_scripts_style(script):
    text = f"{RUN} \\\n    {PP} 2 \\\n    --lr 1"
    new = "--num-layers-per-virtual-pipeline-stage 2"
    assert edited(script(text), vpp=2) == f"{RUN} \\\n    {PP} 2 \\\n    {new} \\\n    --lr 1\n"
    text = f"A=(\n\t{PP} 2  # two\n)\n{RUN} ${{A[@]}}"
    assert edited(script(text), vpp=2) == f"A=(\n\t{PP} 2  # two\n\t{new}\n)\n{RUN} ${{A[@]}}\n"


def test_a_value_that_follows_from_an_edited_one_is_put_right(script):
    text = f"TP=2\nPP=2\nGBS=$((8 / TP / PP * 16))\n{RUN.replace('64', '$GBS')} {TP} $TP {PP} $PP"
    assert "GBS=$((8 / TP / PP * 16))" in edited(script(QUEUES + text), tp=4, pp=1)
    path = script(edited(script(QUEUES + text), tp=4))
    assert "TP=4\nPP=2\nGBS=32\n" in path.read_text()


def test_a_flag_that_the_new_strategy_cannot_have_goes(script):
    path = script(f"{RUN} {PP} 2 --defer-embedding-wgrad-compute")
    assert edited(path, pp=4) == f"{RUN} {PP} 4 --defer-embedding-wgrad-compute\n"
    assert edited(path, pp=1) == f"{RUN} {PP} 1\n"


def test_one_variable_that_feeds_two_degrees(script):
    path = script(f"{QUEUES}TP=2\n{RUN} --num-experts 8 --disable-bias-linear {TP} $TP --sequence-parallel")
    seen = by_bash(script(edited(path, tp=4, etp=2)))
    assert (seen[TP], seen["--expert-tensor-parallel-size"]) == (["4"], ["2"])


def test_the_environment_is_set_below_the_directives(script):
    text = edited(script(f"#!/bin/bash\n#SBATCH -N 1\n\n{RUN}"), tp=2)
    assert text.startswith(f"#!/bin/bash\n#SBATCH -N 1\n{QUEUES}")
    path = script(edited(script(text), tp=1, zero=3, overlap_dp=True))
    assert by_bash(path)["--queues"] == ["32"]


def test_another_number_of_gpus(script):
    head = "#SBATCH --nodes=2\n#SBATCH --ntasks=2\n#SBATCH --gres=gpu:h100:8\n"
    launch = RUN.replace("torchrun", "srun torchrun --nnodes $SLURM_NNODES")
    assert edited(script(head + launch), gpus=32) == head.replace("=2", "=4") + launch + "\n"
    launch = RUN.replace("torchrun", "torchrun --nnodes $N")
    assert edited(script(f"N=1\n{launch}"), gpus=16) == f"N=2\n{launch}\n"
    with pytest.raises(InputError, match="starts one node"):
        edited(script(RUN), gpus=16)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("arrays.sh", {"tp": 4, "pp": 2, "vpp": 3, "micro_batch": 2, "recompute_layers": 1}),
        ("strings.sh", {"tp": 1, "pp": 2, "vpp": 1, "ep": 16, "recompute_layers": 0}),
        ("slurm.sbatch", {"tp": 1, "pp": 4, "micro_batch": 2, "recompute_layers": 0}),
    ],
)
def test_whole_scripts_read_back_as_the_plan(tmp_path, name, settings):
    path = Path(shutil.copy(EXAMPLES / name, tmp_path))
    plan = planned(path, **settings)
    applied = apply(plan, path)
    applied.save()
    assert planned(path).predicted == plan.predicted
    assert not apply(plan, path).diff
    comments = [line for line in (EXAMPLES / name).read_text().splitlines() if line.lstrip().startswith("#")]
    assert all(line in applied.text for line in comments)


def test_a_deepspeed_config_that_the_script_writes_follows(tmp_path):
    path = Path(shutil.copy(EXAMPLES / "slurm.sbatch", tmp_path))
    apply(planned(path, micro_batch=2, zero=0, optimizer_offload=False), path).save()
    seen = by_bash(path, SLURM_JOB_ID="7", SLURM_NNODES="4", SLURM_PROCID="0")
    config = json.loads((tmp_path / "ds.7.json").read_text())
    assert (seen["--micro-batch-size"], config["train_micro_batch_size_per_gpu"]) == (["2"], 2)
    assert config["zero_optimization"] == {"stage": 0}
    assert "STAGE=0\n" in path.read_text()
    apply(planned(path, zero=1, overlap_dp=True), path).save()
    assert '{"stage": $STAGE, "overlap_comm": true}' in path.read_text()


def test_arguments_choose_the_branch(script, cli, tmp_path):
    path = script(f"{QUEUES}case $1 in small) TP=1;; large) TP=2;; esac\n{RUN} {TP} $TP")
    planned(path, arg="large", tp=4, sequence_parallel=False).save(plan := tmp_path / "plan.yaml")
    refused = cli("apply", plan, path)
    assert refused.status == 2
    assert "--arg" in refused.err and f"change {TP} to 4" in refused.err
    assert "+case $1 in small) TP=1;; large) TP=4;; esac" in cli("apply", plan, path, "--arg", "large").out


def test_a_script_for_several_models_needs_its_arguments(script):
    path = script(f"if [ $1 = a ]; then L=8; else L=4; R=--recompute-activations; fi\n{RUN} --num-layers $L $R")
    with pytest.raises(InputError, match=r"model.layers is unknown .* --arg"):
        apply(planned(path, arg="a", pp=2), path)


def test_a_change_of_checkpoint_format_is_announced(script):
    path = script(f"{RUN} --use-distributed-optimizer --overlap-grad-reduce --ckpt-format torch_dist")
    applied = apply(planned(path, zero=3), path)
    assert "--ckpt-format fsdp_dtensor" in applied.text
    assert any("checkpoint must be converted" in line for line in applied.warnings)


def test_a_sourced_file_changes_only_in_place(script, cli, tmp_path):
    sizes = script("TP=2", "sizes.sh")
    path = script(f"{QUEUES}source ./sizes.sh\n{RUN} {TP} $TP")
    planned(path, tp=4, sequence_parallel=False).save(plan := tmp_path / "plan.yaml")
    assert cli("apply", plan, path, "-o", tmp_path / "new.sh").status == 0
    assert sizes.read_text() == "TP=2\n"
    assert by_bash(tmp_path / "new.sh")[TP] == ["4"]
    assert cli("apply", plan, path, "--in-place").status == 0
    assert sizes.read_text() == "TP=4\n"


def test_flags_in_a_called_script_cannot_be_removed_from_a_copy_of_its_caller(script, tmp_path):
    script(f"{RUN} --recompute-activations", "inner.sh")
    path = script("bash inner.sh")
    with pytest.raises(InputError, match=r"(?s)Without -o.*remove --recompute-activations"):
        apply(planned(path, recompute_modules="none"), path, tmp_path / "new.sh")


def test_nothing_is_run_or_replaced_unasked(script, cli, tmp_path):
    path = script(f"touch {tmp_path}/ran\n{RUN}")
    path.chmod(0o755)
    before = path.read_bytes()
    planned(path, pp=2).save(plan := tmp_path / "plan.yaml")
    assert cli("apply", plan, path).out.startswith(f"--- {path}")
    assert "--in-place" in cli("apply", plan, path, "-o", path).err
    assert cli("apply", plan, path, "-o", plan).status == 2
    done = cli("apply", plan, path, "-o", tmp_path / "new.sh", "--json").json()
    assert done["changes"] == [{"file": str(path), "setting": PP, "action": "add", "old": None, "new": 2}]
    assert path.read_bytes() == before
    assert (tmp_path / "new.sh").stat().st_mode == path.stat().st_mode
    assert not (tmp_path / "ran").exists()


def test_a_script_saved_on_windows_keeps_its_bytes(tmp_path):
    def saved(pp):
        return f"\ufeff# 训练\r\nPP={pp}\r\n# plain\n{RUN} \\\r\n  {PP} $PP".encode()

    (path := tmp_path / "train.sh").write_bytes(saved(2))
    apply(planned(path, pp=4), path).save()
    assert path.read_bytes() == saved(4)


def test_a_plan_for_another_model_is_refused(script):
    plan = planner.estimate("llama3-8b", device="h100", gpus=8, tp=2)
    with pytest.raises(InputError, match=r"another model \(layers 32, not 8"):
        apply(plan, script(RUN))


def test_further_flags_for_a_trial(script):
    path = script(f'OUT=$(date +%F)\nA="--save $OUT --load $OUT/last"\n{RUN} $A --train-iters 9000 "$@"')
    further = {"--save": ABSENT, "--load": ABSENT, "--train-iters": 12, "--exit-interval": 12, "$TRIAL": "1"}
    applied = apply(planned(path, pp=2), path, further=lambda _: further)
    seen = by_bash(script(applied.text))
    assert not seen.keys() & {"--save", "--load"}
    assert (seen["--train-iters"], seen["--exit-interval"], seen[PP]) == (["12"], ["12"], ["2"])


def test_a_search_on_a_script_ends_with_a_hint_that_works(script, cli, tmp_path):
    path = script(f"{RUN} {TP} $1")
    narrow = ["--device", "h100", "--tp", "1", "--pp", "2", "--cp", "1", "--alternatives", "0"]
    hint = cli("search", path, "--arg", "2", *narrow, "-o", tmp_path / "plan.yaml").out.splitlines()[-1]
    assert hint == f"Next: planner apply {tmp_path / 'plan.yaml'} {path} --arg 2"
    assert f"{PP} 2" in cli(*hint.split()[2:]).out


def scattered(rng):
    """A script whose flags are dealt at random to variables, strings, arrays and the command itself."""
    groups = [f"--{group.strip()}" for group in GPT.split("--")[1:]]
    groups += [f"{TP} 2", f"{PP} 2", "--micro-batch-size 1", "--global-batch-size 64", "--sequence-parallel"]
    groups += ["--num-layers-per-virtual-pipeline-stage 2", "--recompute-activations", "--lr 3e-4", "--split 9,1,0"]
    rng.shuffle(groups)
    lines = [QUEUES.strip()]
    for index, group in enumerate(groups):
        flag, _, value = group.partition(" ")
        if value and rng.random() < 0.5:
            lines.append(f"export V{index}=" + rng.choice([value, f'"{value}"', f"${{V{index}:-{value}}}"]))
            groups[index] = flag + rng.choice(" =") + rng.choice([f"$V{index}", f"${{V{index}}}"])

    def joined(start, *separators):
        return rng.choice(separators).join(groups[start::4])

    lines.append('A="' + rng.choice(["", " \\\n  "]) + joined(0, " ", " \\\n  ") + rng.choice(["", " \\\n  "]) + '"')
    lines.append(rng.choice(['A+=" {}"', 'A="$A {}"']).format(joined(1, " ", " \\\n\t")))
    lines.append("B=(\n  " + joined(2, " ", "\n  ", "  # note\n  ") + "\n)")
    launch = "torchrun --nproc_per_node 8 pretrain_gpt.py $A ${B[@]} \\\n  " + joined(3, " ", " \\\n  ")
    wrapping = rng.choice(["{}", "{} 2>&1 | tee log", 'C="{}"\neval $C', "go() {{\n  {}\n}}\ngo", 'bash -c "{}"'])
    return "\n".join([*lines, wrapping.format(launch.replace("[@]", "[*]") if '"' in wrapping else launch)])


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLANNER_TEST_SEEDS", 6))))
def test_seeded_scripts(script, seed):
    path = script(scattered(random.Random(seed)))
    before = by_bash(path)
    settings = {"tp": 1, "pp": 4, "vpp": 1, "layers_per_stage": "1,3,2,2", "micro_batch": 2, "zero": 1}
    after = by_bash(script(edited(path, **settings, recompute_modules="mlp,layernorm")))
    for flag in ("--sequence-parallel", "--num-layers-per-virtual-pipeline-stage", "--recompute-activations"):
        del before[flag]
    assert after == before | {
        TP: ["1"],
        PP: ["4"],
        LAYOUT: ["Et|t*3|t*2|t*2L"],
        "--micro-batch-size": ["2"],
        "--use-distributed-optimizer": [],
        "--recompute-granularity": ["selective"],
        "--recompute-modules": ["layernorm", "mlp"],
    }
