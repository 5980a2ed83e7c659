"""Seeded scripts made of the idioms that launch scripts use. Each starts `run`, with words for bash to judge."""


class Writer:
    def __init__(self, rng):
        self.rng = rng
        self.numbers = ["OUTER"]
        self.strings = []
        self.arrays = []
        self.count = 0

    def pick(self, *choices):
        """One of the choices. Only that one is built, if it is a function."""
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def name(self, stem):
        self.count += 1
        return f"{stem}_{self.count}"

    def number(self):
        name = self.rng.choice(self.numbers)
        other = self.rng.choice(self.numbers)
        small = self.rng.randint(1, 9)
        return self.pick(
            *(str(small), str(small * 8), f"${name}", f"${{{name}}}", f"${name}", "$1"),
            f"$(({name} {self.pick('+', '*', '|', '>', '==')} {small}))",
            f"$(( (${name}+${{{other}}}) / {small} % 7 ))",
            f"$[${name}+{small}]",
            f"$(expr ${name} \\* {small})",
            f"`expr ${name} + {small}`",
            f"${{{self.name('UNSET')}:-{small}}}",
            f"${{{self.name('UNSET')}:-$(({name}*2))}}",
            f"${{{name}:-{small}}}",
            f"$(({name} > {small} ? {name} : {other}))",
        )

    def value(self):
        name = self.rng.choice(self.numbers)
        return self.pick(
            *(self.number, self.number, self.number, "bf16", "1.5e-4", "99,1,0"),
            f"[0]*${name}+[1]*{self.rng.randint(1, 60)}",
            f"${name},${name},1",
            f"/data/tp${{{name}}}_x/text",
            f"$(printf %03d ${name})",
            f"${{{name}//1/x}}",
            f"${{#{name}}}",
        )

    def flags(self, separators):
        words = []
        for _ in range(self.rng.randint(1, 4)):
            flag = f"--{self.pick('num-layers', 'tp', 'seq_length', 'lr', 'bf16')}"
            word = self.pick(
                flag, lambda flag=flag: f"{flag} {self.value()}", lambda flag=flag: f"{flag}={self.value()}"
            )
            if self.strings and self.rng.random() < 0.25:
                name = self.rng.choice(self.strings)
                word = self.pick(f"${name}", f"${{{name}}}", f"${{{name}:+--more ${name}}}")
            words += [word, self.rng.choice(separators)]
        return "".join(words[:-1])

    def quoted_flags(self):
        opening = self.pick("", " ", " \\\n  ", "\n    ")
        closing = self.pick("", " \\\n  ", "\n")
        return '"' + opening + self.flags([" ", " \\\n    ", "\n    ", "\\\n  ", "\t"]) + closing + '"'

    def array_items(self):
        separators = [" ", "\n    ", " \\\n    ", "  # it's a (remark)\n    ", "\n    # --off 1\n    "]
        return self.pick(lambda: self.flags(separators), lambda: f'"{self.flags([" "])}"', "--layout 'Et*3|(tt|)*2,L'")

    def new_number(self):
        name = self.name("N")
        value = self.number()
        text = self.pick(
            *(f"{name}={value}", f'{name}="{value}"', f"export {name}={value}", f"declare -i {name}={value}+1"),
            *(f": ${{{name}:={value}}}", f"(({name} = {value} + 1))", f'printf -v {name} "%d" {value}'),
            f'[ -z "${name}" ] && {name}={value}',
            f"read {name} <<< {value}",
        )
        self.numbers.append(name)
        return text

    def new_string(self):
        name = self.name("OPTS")
        lines = self.flags([" ", "\n", " \\\n  "])
        text = self.pick(
            *[lambda: f"{name}={self.quoted_flags()}"] * 3,
            f"read -r -d '' {name} <<EOF\n{lines}\nEOF",
            f"{name}=$(cat <<EOF\n{lines}\nEOF\n)",
            lambda: f"{name}=$(echo {self.flags([' '])})",
            lambda: f'printf -v {name} "%s " {self.flags([" "])}',
        )
        self.strings.append(name)
        return text

    def new_array(self):
        name = self.name("ARGS")
        text = f"{self.pick('', 'declare -a ')}{name}=(\n    {self.array_items()}\n)"
        self.arrays.append(name)
        return text

    def change(self):
        string = self.rng.choice(self.strings)
        array = self.rng.choice(self.arrays)
        return self.pick(
            lambda: f"{string}+=' '{self.quoted_flags()}",
            lambda: f'{string}="${{{string}}} {self.flags([" "])}"',
            lambda: f"{array}+=({self.array_items()})",
            lambda: f'{array}=("${{{array}[@]}}" {self.flags([" "])})',
            lambda: f"{self.rng.choice(self.numbers)}={self.number()}",
        )

    def condition(self):
        left = self.number()
        right = self.number()
        return self.pick(
            *(f"[ {left} -gt {right} ]", f'[ "{left}" = "{right}" ]', f"[[ {left} -le {right} || {left} == 1* ]]"),
            *(f"(( {left} % 2 ))", f"test {left} -ne {right}", f"! [ {left} -lt 5 -a {right} -lt 5 ]"),
            '[[ "$2" == two* ]]',
        )

    def control(self):
        function = self.name("add")
        array = self.rng.choice(self.arrays)
        return self.pick(
            lambda: f"if {self.condition()}; then\n  {self.change()}\nelse\n  {self.change()}\nfi",
            lambda: f"if {self.condition()}\nthen :\nelif {self.condition()};then {self.change()}; fi",
            lambda: f"{self.condition()} {self.pick('&&', '||')} {self.change()}",
            lambda: f"case {self.number()} in\n 1|2) {self.change()} ;;\n [3-6]) ;;\n *) {self.change()}\nesac",
            lambda: f"for i in {self.pick('{1..2}', 'a b', '$(seq 2)')}; do {array}+=(--i $i); done",
            lambda: f"for ((i = 0; i < 2; i++)); do\n  {array}+=($((i + 1)))\ndone",
            lambda: f'{function}() {{\n  local n=$1\n  {array}+=(--n "$n" $#)\n}}\n{function} {self.number()} x',
            lambda: f"( {self.change()} )",
            lambda: f'echo "step {self.number()}: it\'s $(date)" | tee -a log > /dev/null 2>&1',
        )

    def launch(self):
        string = self.rng.choice(self.strings)
        array = self.rng.choice(self.arrays)
        spread = self.pick(f"${{{array}[@]}}", f'"${{{array}[@]}}"', f"${{{array}[*]}}")
        own = self.flags([" ", " \\\n    ", " \\\n    `# remark` \\\n    "])
        plain = self.flags([" "])
        return self.pick(
            f"run ${string} \\\n    {spread} \\\n    {own} 2>&1 | tee log",
            f"A=1 run {own} > log {spread} ${{{string}}}",
            f'cmd="run {plain}"\necho $cmd\neval $cmd',
            f"export {string}\nbash -c 'run ${string} --rank $1' shell {self.number()}",
            f'main() {{ run {own} "$@"; }}\nmain {spread}',
        )


def random_script(rng):
    writer = Writer(rng)
    lines = ["#!/bin/bash", writer.new_number(), writer.new_string(), writer.new_array()]
    for _ in range(rng.randint(3, 10)):
        lines.append(writer.pick(writer.new_number, writer.new_string, writer.new_array, writer.change, writer.control))
    return "\n".join([*lines, writer.launch(), writer.launch()])
