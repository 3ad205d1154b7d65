"""`make generate`: writes the SDK's types and `quantwire.ops` from the table of ops. A test keeps them current."""

import inspect
import subprocess
import sys
import textwrap
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from quantwire.op_methods import OpMethods
from quantwire_protocol import dtypes, weights
from quantwire_protocol.ops import OPS

SDK = Path(__file__).parents[1] / "clients" / "quantwire"
NOTICE = "# Written by `make generate` from the ops' models. Do not edit."
ALIASES = {
    **{getattr(dtypes, name): f"{name} | DTypeObject" for name in ("DType", "Float", "Quantized")},
    **{getattr(weights, name): name for name in ("ReadFormat", "TargetFormat")},
}
HEAD = f"""{NOTICE}
# ruff: noqa: E501
# mypy: disable-error-code="overload-overlap"
# fmt: off
from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, Literal, overload

from quantwire.hints import Array, DTypeObject, Later, Number, Step, SupportsArray, Torch, Values
from quantwire.methods import Methods
from quantwire_protocol.dtypes import DType, Float, Quantized
from quantwire_protocol.weights import FloatFormat, ReadFormat, TargetFormat
"""


class Form(NamedTuple):
    outputs: int | None
    """None where the types cannot tell."""
    narrowed: tuple[str, ...] = ()
    """Parameters that stand in for the op's own."""


SIGNED = [each for each in dtypes.QUANTIZED if not dtypes.is_unsigned(each)]
UNSIGNED = [each for each in dtypes.QUANTIZED if dtypes.is_unsigned(each)]
SYMMETRIC = [each for each in get_args(weights.WrittenFormat) if not weights.FORMATS[each].zero_point]
FORMS = {
    "layer_norm": [
        Form(1, ("return_stats: Literal[False] = ...",)),
        Form(3, ("return_stats: Literal[True]",)),
        Form(None),
    ],
    "dynamic_quantize": [
        Form(2, (f"dtype: Literal{SIGNED} = ...", "symmetric: Literal[True] | None = ...")),
        Form(3, ("symmetric: Literal[False]",)),
        Form(3, (f"dtype: Literal{UNSIGNED}",)),
        Form(None),
    ],
    "encode_weight": [
        Form(3, ("format: FloatFormat",)),
        Form(4, (f"format: Literal{SYMMETRIC}",)),
        Form(5, ("format: Literal['w4a16-asym']",)),
        Form(None),
    ],
    "chain": [Form(None)],
}
"""For the ops whose arguments decide how many outputs there are."""


def spelled(hint):
    if get_origin(hint) is Annotated:
        return spelled(get_args(hint)[0])
    if hint in ALIASES:
        return ALIASES[hint]
    if get_origin(hint) in (Union, UnionType):
        return " | ".join(map(spelled, get_args(hint)))
    if get_origin(hint) is Literal:
        return f"Literal{list(get_args(hint))}"
    return {NoneType: "None", float: "Number"}.get(hint, hint.__name__)


def type_of(op, name):
    if name in op.tensor_arguments:
        return "Values" if op.model_fields[name].is_required() else "Values | None"
    own = {"block_size": "int | Sequence[int] | None", "steps": "Sequence[Step]"}
    return own.get(name) or spelled(get_type_hints(op)[name])


def definition(op, form, x, array, wrap):
    narrowed, parameters = {each.partition(":")[0]: each for each in form.narrowed}, ["self", f"x: {x}"]
    for name, parameter in list(inspect.signature(getattr(OpMethods, op.op)).parameters.items())[2:]:
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        hint = "SupportsArray | None" if name == "out" else type_of(op, name)
        parameters.append(
            narrowed.get(name) or f"{name}: {hint}{'' if parameter.default is parameter.empty else ' = ...'}"
        )
    result = (
        "Any" if not form.outputs else array if form.outputs == 1 else f"tuple[{', '.join([array] * form.outputs)}]"
    )
    return f"def {op.op}({', '.join(parameters)}) -> {wrap.format(result)}:"


def methods(wrap):
    """An editor shows the first overload's help."""
    for op in OPS.values():
        forms = FORMS.get(op.op, [Form(len(op.outputs))])
        kinds = {form: [("Torch", "Torch")] * bool(form.outputs) + [("Values", "Array")] for form in forms}
        first, *others = (definition(op, form, *kind, wrap) for form in forms for kind in kinds[form])
        mark = "@overload\n" if others else ""
        yield f"{mark}{first}\n" + textwrap.indent(f'"""{getattr(OpMethods, op.op).__doc__}\n"""', "    ")
        yield from (f"{mark}{each} ..." for each in others)


def stub():
    classes = [HEAD]
    for name, wrap in (("OpMethods", "{}"), ("AsyncOpMethods", "Later[{}]")):
        results = ", ".join(map(wrap.format, ("Any", "dict[str, Any]", "list[dict[str, Any]]")))
        classes.append(
            f"class {name}(Methods[{results}], metaclass=ABCMeta):\n"
            + textwrap.indent("\n".join(methods(wrap)), "    ")
            + "\n"
        )
    return "\n".join(classes)


def ops_module():
    names = sorted(op.__name__ for op in OPS.values())
    about = "The steps of a chain, such as `ops.LayerNorm(weight=w)`. Each takes its op's arguments."
    text = f'{NOTICE}\n"""{about}"""\n\nfrom quantwire_protocol.ops import {", ".join(names)}\n\n__all__ = {names}\n'
    return subprocess.check_output([sys.executable, "-m", "ruff", "format", "-"], input=text, text=True, cwd=SDK)


def files():
    return {SDK / "op_methods.pyi": stub(), SDK / "ops.py": ops_module()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
