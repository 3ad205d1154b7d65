"""PTX text as a list of instructions."""

import re
from typing import NamedTuple

_ENTRY = re.compile(
    r"\.entry\s+\w+\((?P<parameters>.*?)\)(?P<directives>[^{]*)\{(?P<body>.*?)(\n\s*\.(file|section)|\Z)", re.S
)
_PARAMETER = re.compile(r"\.param \.[a-z](\d+)[^,]*?(\w+_param_\d+)")
_LABEL_OR_BRACE = re.compile(r"[{}]\s*|(?P<label>[$\w]+):(?!:)\s*")
_STATEMENT = re.compile(r"(?:@(?P<guard>!?%?\w+)\s+)?(?P<opcode>[\w.:]+)\s*(?P<operands>.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Instruction(NamedTuple):
    """`@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1]` has the name `ld` and three modifiers. The last is its type."""

    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: list[str | list[str]]
    text: str

    @property
    def type(self):
        return self.modifiers[-1]


class Kernel(NamedTuple):
    parameter_bytes: dict[str, int]
    threads: int
    code: list[Instruction]
    labels: dict[str, int]


def _instruction(text):
    statement = _STATEMENT.match(text)
    name, *modifiers = statement["opcode"].split(".")
    operands = [
        [register.strip() for register in operand[1:-1].split(",")] if operand[0] == "{" else operand
        for operand in _OPERAND.findall(statement["operands"])
    ]
    return Instruction(statement["guard"], name, tuple(modifiers), operands, text)


def parse(text):
    entry = _ENTRY.search(re.sub(r"//.*|\.loc\b.*", "", text))
    code, labels = [], {}
    for statement in map(str.strip, entry["body"].split(";")):
        while prefix := _LABEL_OR_BRACE.match(statement):
            if prefix["label"]:
                labels[prefix["label"]] = len(code)
            statement = statement[prefix.end() :]
        if statement and not statement.startswith("."):
            code.append(_instruction(statement))
    parameter_bytes = {name: int(bits) // 8 for bits, name in _PARAMETER.findall(entry["parameters"])}
    return Kernel(parameter_bytes, int(re.search(r"\.reqntid (\d+)", entry["directives"])[1]), code, labels)
