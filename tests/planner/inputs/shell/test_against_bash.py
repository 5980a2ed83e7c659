"""The interpreter must give the words that bash gives, or say that they are unknown."""

import os
import random
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from planner.inputs.caller import Caller
from planner.inputs.shell.branches import Script
from planner.inputs.shell.values import origin, shown

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["bash", "expr", "seq", "cut", "tr", "wc"])), reason="needs bash"
)
random_script = runpy.run_path(str(Path(__file__).with_name("random_scripts.py")))["random_script"]

# `run` stands in for a training program. It prints its arguments where no redirection reaches.
STAND_IN = "set -f; exec 9>&1 >/dev/null; run() { printf '%s\\1' run \"$@\" >&9; printf '\\2' >&9; }; export -f run\n"
SEEDS = range(int(os.environ.get("PLANNER_TEST_SEEDS", 40)))


def by_bash(text, folder, caller):
    (folder / "train.sh").write_text(STAND_IN + text + "\n")
    done = subprocess.run(
        ["bash", "train.sh", *(caller.arguments or ())],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        env={"PATH": "/usr/bin:/bin", **caller.environment},
        cwd=folder,
    )
    assert "syntax error near" not in done.stderr
    return [call.split("\1")[1:-1] for call in done.stdout.split("\2")[:-1]]


def on_paper(text, folder, caller):
    shell = Script(folder / "train.sh", text + "\n", caller).follow({})
    calls = [launch.chars[launch.chars.index("run") + 1 :] for launch in shell.launches if "run" in launch.chars]
    return calls, shell


SNIPPETS = [
    "a=3; set -- 4 5; run $a,$a,1 $1,$2,3 --x=$a ${b:-$((a*(a+1)))} ${c:-$((${a} * 2))}; d=${d:-$(($a*2))}; run $d",
    'a=(p q r s); run "${a[@]:2}" ${a[@]:1:2} $([ ${#a[@]} -gt 1 ] && echo --p)',
    'a=3; b="$a $a"; run $b "$b" \'$b\' x${a}y "" \\$a',
    'a=(1 "2 3"); a+=(4); b=("${a[@]}" 5); run "${b[@]}" ${b[@]} "${b[*]}" ${#b[@]} ${b[1]} $b ${b[-1]}',
    'a=; run ${a:-x} ${a-y} "${u:-"p q"}" ${a:+z}; : ${n:=7}; run $n ${n:+--n $n} "${u:-${v:-deep}}"',
    "run $((7/2)) $((-7/2)) $((-7%3)) $((2**10)) $((1<<4)) $((3>2?10:20)) $((010+1)) $((10#08)) $[2*3] $((!0+1))",
    "a=2; b=a; ((a*=3)); ((a++)); let c=a+1; declare -i d=a*2; run $a $((b+1)) $c $d $((a>1 && c>100))",
    "run $(expr 6 \\* 7) `echo hi` $(echo $((1+1))) $(seq 2 4) {1..3}",
    "p=/a/b/c.tar.gz; run ${p##*/} ${p%.*} ${p%%.*} ${p#*/} ${p//a/x} ${p/a/x} ${p:1:3} ${#p} ${p^^} ${p//./}",
    'for i in 1 2 3; do [ $i = 2 ] && continue; s="${s:-}$i"; done; for ((i=0;i<3;i++)); do s+=$i; done; run $s',
    "i=0; while [ $i -lt 5 ]; do i=$((i+1)); if ((i==3)); then break; fi; done; run $i",
    "i=0; until [[ $i -ge 4 ]]; do ((i++)); done; run $i",
    'f() { local x=$1; shift; y="$x-$#"; run "$@"; return 1; }; x=out; f a b "c d" || run $x $y',
    'a=5; if [ $a -lt 3 ]; then run a; elif [ "$a" != 5 -o $a -eq 5 ]; then run b; else run c; fi',
    "a=7b; if [[ $a == 13* || ! ( $a == 7* && -n $a ) ]]; then run a; elif test $a = 8; then run b; else run c; fi",
    'a=13B; case "${a,,}" in 7b) run 7;; 13b|14b) run 13;; *) run other;; esac',
    "declare -A h=([s]=1 [l]=2); h[x]=9; k=l; run ${h[$k]} ${h[x]}",
    'c="run --a \\"b c\\" --d"; eval $c; eval "$c e"',
    "a=1; (a=2; run $a); run $a; b=$(a=3; echo $a); run $a $b; a=4 run $a; run $a",
    "run --a 1 \\\n  `# a comment` \\\n  --b 2 > /dev/null --c 3",
    "run --a 1 \\\n  # --b 2 \\\n  --c 3\nrun --d",
    'x=1\nread -r -d "" o <<EOF\n--a $x\n  --b ${x}\nEOF\np=$(cat <<EOF\n--c $x $x\nEOF\n)\nrun $o $p',
    'o="\n  --a 1 \\\n  --b "2" \\\n"\nt=4\nq="$t $t\n  $t"\nrun $o --layout "Et*3|(tt|)*2,L" --f \\(\\[0\\]*3\\) "$q"',
    "a=true; if $a; then run y; fi; a=false; $a && run n; ! $a && run z; unset a; run ${a:-gone} x$a",
    'A=1\nB=$A\nrun $A $B\nexport C=$B D="x y"\nrun $C $D; set -- p q; run $2 "$@"',
    '[ -z "$T" ] && T=4; if [ -z "${P}" ]; then P=2; fi; run $T $P',
    'a="--x 1"; j=" \\\n  p.py \\\n  --y 2 \\\n  $a \\\n  ${a} \\\n  "; run $j',
    "f=2; r=6; o=(--freq [0]*$f+[1]*$r [$f] x[$r]y); run ${o[@]} [0]*$f+[1]*${r}",
    'k=(1 0 1); printf -v f "[%s]" "$(IFS=,; echo "${k[*]}")"; run $f $(printf "%03d-%s," 7 a 8 b)',
    "printf -v t 't%.0s' {1..4}; run $t $(printf '%s|' $(seq 1 2 6)) $(seq -s, 0 3) {a,b}{1..2} {01..03}",
    's=4,8,,2; IFS=, read -ra p <<< "$s"; run "${p[@]}"; read a b <<< " x  y z "; run "$a" "$b"',
    'while read -r k v; do run $k "$v"; done <<EOF\na 1\nb 2 3\nEOF',
    "n=tp; tp=4; a=(x y z); run ${!n} ${!a[@]} ${a[@]/#/-} ${a[@]%z} ${#a[1]} ${n: -1} ${n^} ${a[$((1+1))]} ${a[tp-3]}",
    "cat <<-EOF | tee c.txt\n\t--a $((2*3)) \\\n\t--b \\$x\n\tEOF\nrun $(cat c.txt)",
    'set -- -t 4 -v -p2 x; while getopts "t:p:v" o; do run $o $OPTARG; OPTARG=; done; shift $((OPTIND-1)); run $1',
    'set -- --tp 2 --x; while [[ $# -gt 0 ]]; do case "$1" in --tp) T=$2; shift 2;; *) shift;; esac; done; run $T',
    "for a in 1 2; do for b in 1 2; do [ $b = 2 ] && continue 2; run $a $b; done; run no; done",
    'x=$(case a in a) echo "(1)";; esac); if [[ $x =~ ^\\([0-9]+\\)$ ]] then run "$x"; fi',
    "function f {\n run $(( $1 & 6 == 6 )) $((1 < 2 < 2)) $((0x10)) $((2#11)) $((-2**2)) $((3--1))\n}\nf 7",
    "i=1; run $((i++)) $((i+=2, i*2)) $((0 && i++)) $i $((i>1 ? i>9 ? 1 : 2 : 3))",
    "export E=1; L=2; bash -c 'run $E ${L:-unset} $1' name 3; M=5 bash -c \"run \\$M $L\"",
    "cat > job.sh <<'EOF'\nrun $1 $(($1*2))\nEOF\nbash job.sh 4",
    '[ a = "*" ] || run 1; [[ a == "*" ]] || run 2; [[ a == * ]] && run 3; e=; [ $e = x ] || run 4',
    "run 2>&1 a <<< x b 'é 训' \"$(echo 'a  b')\" $'c\\td' \"${u:-'q'}\"",
    'a=(x y); a[5]=z; a+=(w); unset \'a[0]\'; run ${a[@]} ${!a[@]} "${a[@]+"${a[@]}"}"; e=(); run "${e[@]}" "$*"',
    'for A in TP=4 P=a=b; do K=$(echo $A | cut -f1 -d=); export "$K"="${A:${#K}+1}"; done; run $TP $P',
    "s=a,b,c; for f in 2 2- 3 4; do run $(echo $s | cut -d , -f $f) $(echo x | cut -d, -f$f); done",
    "run $(echo 0,1,2 | tr , '\\n' | wc -l) $(echo 7B | tr A-Z a-z) $(wc -w <<< 'a b') $(echo 1_0 | tr -d _)",
]


@pytest.mark.parametrize("text", SNIPPETS, ids=range(len(SNIPPETS)))
def test_each_idiom(text, tmp_path):
    expected = by_bash(text, tmp_path, Caller(()))
    assert expected
    assert on_paper(text, tmp_path, Caller(()))[0] == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_scripts_made_of_the_idioms(seed, tmp_path):
    text = random_script(random.Random(seed))
    caller = Caller(("4", "two words"), {"OUTER": "2"})
    expected = by_bash(text, tmp_path, caller)
    assert expected
    assert on_paper(text, tmp_path, caller)[0] == expected

    # Without the caller's values, whatever is still known must be right.
    calls, shell = on_paper(text, tmp_path, Caller())
    if shell.asked or shell.defaults.keys() & {"$1", "$2", "$OUTER"}:
        return
    assert len(calls) == len(expected)
    for words, real in zip(calls, expected, strict=True):
        remaining = iter(real)
        assert all(word in remaining for word in words if not origin(word))
        assert all(shown(word).isascii() for word in words)
