"""A trial leaves the real run's files as they are. Real bash and the real tools run the script's other lines."""

import os
from pathlib import Path

import pytest

TORCHRUN = """#!/bin/bash
for word in "$@"; do case "$word" in *hosts|*/base|*/text) ls "$word"* > /dev/null || exit 3 ;; esac; done
sleep 0.2
for i in 1 2 3 4; do echo " iteration $i/ 99 | elapsed time per iteration (ms): 50000.0 |"; done
"""
SRUN = """#!/bin/bash
while [[ $1 == -* ]]; do
  case $1 in --output=*) exec > "${1#*=}" ;; -o) exec > "$2"; shift ;; esac
  shift
done
exec "$@"
"""
TRAIN = (
    "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 "
    "--seq-length 1024 --max-position-embeddings 1024 --vocab-size 32768 --bf16 --use-distributed-optimizer "
    "--micro-batch-size 1 --global-batch-size 64 --train-iters 5000 --save $RUN --load=$RUN --tensorboard-dir $BOARD"
)
REAL_FILES = (
    "store/a/iter_0004000/weights",
    "store/events/one",
    "store/a.txt",
    "experiments/a/train.log",
    "logs/a.log",
)
NARROW = ("--device", "h100", "--tp", 1, "--pp", 1, "--cp", 1, "--trials", 1, "--trial-steps", 4, "--launcher", "local")


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in (*REAL_FILES, "checkpoints/base/config.json", "outputs/text.bin"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("real")
    (tmp_path / "bin").mkdir()
    for name, text in {"torchrun": TORCHRUN, "srun": SRUN}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "prune.py").write_text("import shutil, sys; shutil.rmtree(sys.argv[1])")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ROOT", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def tune(cli, lines, folder="trials"):
    top = "#!/bin/bash\nset -eo pipefail\nRUN=$ROOT/store/a\nBOARD=$ROOT/store/events\n"
    Path("train.sh").write_text(top + lines.replace("TRAIN", TRAIN) + "\n")
    return cli("tune", "train.sh", *NARROW, "--dir", folder)


def real_files(project):
    folders = [project / name for name in ("store", "experiments", "logs")]
    return {path: path.read_text() for folder in folders for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "lines",
    [
        'find $RUN -maxdepth 1 -name "iter_*" | xargs -r rm -rf\nTRAIN',
        "find $RUN -name weights -delete\nTRAIN",
        "find $RUN -name weights -exec gzip {} \\;\nTRAIN",
        'rm -rf "$BOARD"/*\ncp $0 $RUN/launch.sh\nTRAIN',
        "TRAIN\nrm -rf $ROOT/sto*",
        'for old in $(ls -d $RUN/iter_*); do /bin/rm -r "$old"; done\nTRAIN',
        "if [ -d $RUN ]; then if [ -d $BOARD ]; then mv $RUN $RUN.old; fi; fi\nTRAIN",
        "TRAIN && python3 prune.py $RUN/iter_0004000",
        'retry() { "$@" || "$@"; }\nretry rm -r $RUN\nretry TRAIN',
        'bash -c "rm -r $RUN; TRAIN"',
        "clean() { if [ -d $RUN ]; then rm -r $RUN/iter*; fi; }\ntrap clean EXIT\nTRAIN",
        "trap 'rm -r $RUN' EXIT\nTRAIN",
        "pushd $RUN\nfor old in iter_*; do rm -rf $old; done\npopd\nTRAIN",
        "(cd $RUN && echo 3000 > iter_0004000/weights)\nTRAIN",
        "cd $RUN\ngzip -r iter_0004000\ncd $ROOT\nTRAIN",
        "rm -r $(realpath store)/a\nTRAIN",
        "LAST=$(ls -d $RUN/iter_* | tail -1)\ngzip -r $LAST\nTRAIN",
        "TRAIN\ngzip -r $ROOT/store",
        "ls prune.py | xargs cp -t $RUN\nTRAIN",
        "LOG=$ROOT/store/a.txt\ngrep -c . $LOG\necho started > $LOG\nrm -f $LOG\nTRAIN | tee -a $LOG",
        "exec > $ROOT/store/a.txt 2>&1\nTRAIN",
        "TRAIN 2>&1 | grep -v Warning > $ROOT/store/a.txt",
        'TRAIN | while read line; do echo "$line" >> $ROOT/store/a.txt; done',
        "cp $0 $ROOT/store/a.txt\nTRAIN",
        "sed -Ei s/real/none/ $RUN/iter_0004000/weights\nTRAIN\nsort -o $ROOT/store/a.txt prune.py",
        "trap 'echo over' EXIT\nTRAIN &",
        "env > $RUN/environment\nTRAIN",
        "TRAIN 2>&1 | tee experiments/a/train.log",
        "cd $ROOT\nTRAIN |& tee -a logs/a.log",
        "TRAIN > $ROOT/store/a.txt 2> $ROOT/logs/a.log",
        'LINE="TRAIN &> $ROOT/logs/a_$(date +%s).log"\neval $LINE',
        "exec > >(tee $ROOT/store/a.txt) 2>&1\nTRAIN",
        "nohup TRAIN > logs/a.log 2>&1 &",
        'srun -l --output=$ROOT/logs/a.log sh -c "TRAIN"',
        "srun -o $ROOT/store/a.txt TRAIN",
    ],
)
def test_the_trial_is_timed_and_the_real_files_stay(cli, project, lines):
    before = real_files(project)
    done = tune(cli, lines)
    assert done.status == 0, done.out + done.err
    assert real_files(project) == before


@pytest.mark.parametrize(
    "lines",
    [
        "rm -f $ROOT/hosts\necho one >> $ROOT/hosts\n[ $(wc -l < $ROOT/hosts) = 1 ]\nTRAIN --hostfile $ROOT/hosts",
        "echo one | tee $ROOT/nodes\n[ $(cat $ROOT/nodes | wc -l) = 1 ]\nTRAIN",
        "echo b a | sort > $ROOT/nodes.out\nwc -l < $ROOT/nodes.out\nTRAIN",
        "[ $(sed -n 1p $RUN/iter_0004000/weights) = real ]\ncp $RUN/iter*/weights text\nTRAIN --data-path ./text",
        "WORK=$(mktemp -d -p .)\ntouch $WORK/draft\nmv $WORK/draft $WORK/text\nTRAIN --data-path $WORK/text",
        "TRAIN --data-path 0.5 $(realpath $ROOT/outputs)/text 0.5 $(realpath prune.py)",
        "rm -rf /nowhere/cache  # stale output\nTRAIN",
        "echo one | tee hosts\nTRAIN --hostfile hosts",
        "TRAIN --tokenizer-model checkpoints/base --data-path outputs/text",
    ],
)
def test_what_the_training_reads_is_there(cli, project, lines):
    (project / "hosts").write_text("old\n")
    done = tune(cli, lines)
    assert done.status == 0, done.out + done.err


@pytest.mark.parametrize(
    "line",
    [
        "echo new > $ROOT/notes.txt",
        "cd $ROOT\ndate >> notes.txt",
        "echo new | tee $ROOT/notes.txt",
        "cp prune.py $ROOT/notes.txt",
        "echo new > ~/notes.txt",
        "echo new > notes.txt",
        "echo new > samples.jsonl",
    ],
)
def test_a_file_in_the_working_folder_itself_stays(cli, project, monkeypatch, line):
    monkeypatch.setenv("HOME", str(project))
    files = {project / "notes.txt": "real", project / "samples.jsonl": "too large to copy\n" * 100_000}
    for path, text in files.items():
        path.write_text(text)
    done = tune(cli, f"{line}\nTRAIN")
    assert done.status == 0, done.out + done.err
    assert all(path.read_text() == text for path, text in files.items())


def test_a_launcher_finds_the_file_that_the_script_writes_beside_it(cli, project):
    (project / ".deepspeed_env").write_text("OLD=1\n")
    (project / "bin/check").write_text("#!/bin/bash\ngrep -q NEW .deepspeed_env")
    (project / "bin/check").chmod(0o755)
    assert tune(cli, "echo NEW=1 > .deepspeed_env\ncheck\nTRAIN").status == 0
    assert (project / ".deepspeed_env").read_text() == "OLD=1\n"


def test_the_tunings_folder_may_lie_beside_the_data(cli, project):
    (project / "data").mkdir()
    (project / "data/text.bin").touch()
    assert tune(cli, "TRAIN --data-path data/text", folder="data/trials").status == 0


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("TRAIN --bf16 $(cat more.txt)", "$(cat more.txt) may hand a trial your checkpoints"),
        ("TRAIN $(python3 flags.py)", "$(python3 flags.py) may hand a trial your checkpoints"),
        ('if [ -n "$RESUME" ]; then MORE="--load $RESUME"; fi\nTRAIN $MORE', "would hand a trial --load"),
        ("echo one > $RUN/hosts\nTRAIN --hostfile $RUN/hosts", "a trial would also run `> $RUN/hosts, in the real run"),
        ("source clean.sh\nTRAIN", "a trial would also run `rm -r"),
    ],
)
def test_what_cannot_be_made_harmless_is_refused_before_any_trial(cli, project, monkeypatch, lines, cause):
    (project / "more.txt").write_text("--save /runs/real")
    (project / "clean.sh").write_text("rm -r $RUN\n")
    monkeypatch.setenv("RESUME", "/runs/earlier")
    done = tune(cli, lines)
    assert done.status == 2 and cause in done.err
    assert not Path("trials/trial-1").exists()
