"""Named chains whose tensors stay on the device, read from the `--pipelines` file."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from quantwire_kernels.backends.base import Backend
from quantwire_kernels.planning.planner import make_plan
from quantwire_protocol import safetensors
from quantwire_protocol.call import Call, freeze, parse_op, separate
from quantwire_protocol.codecs.json_text import tensor_reader
from quantwire_protocol.codecs.json_values import literal, load_object
from quantwire_protocol.errors import ArgumentError, QuantwireError, StartError, show
from quantwire_protocol.ops import OPS, Chain
from quantwire_protocol.ops.rows import row_rule
from quantwire_protocol.tensor import WHOLE, Spec, Tensor, Tensors

ANY_SIZE = -1
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class Pipeline(NamedTuple):
    arguments: dict[str, Any]
    tensors: Tensors
    input: Spec
    """Its shape may hold ANY_SIZE."""

    def example(self, any_size: int) -> Spec:
        return Spec(self.input.dtype, tuple(any_size if size == ANY_SIZE else size for size in self.input.shape))

    def expand(self, call: Call) -> Call:
        """The chain that a call to this pipeline stands for."""
        arguments = load_object(call.arguments.encode())
        if unknown := (arguments.keys() - {"x_dtype"}) | (call.tensors.keys() - {"x"}):
            raise ArgumentError(f"unknown argument {show(min(unknown))}; the pipeline {call.op} takes x alone")
        if "x" not in call.tensors:
            raise ArgumentError(f"x is missing; the pipeline {call.op} requires it")
        x = call.tensors["x"]
        dtype, shape = x.spec.relabel(arguments.get("x_dtype") and str(arguments["x_dtype"]), "x_dtype")
        if call.columns and not shape[0] and len(shape) == len(self.input.shape):
            shape = (0, *self.example(0).shape[1:])  # A list column without rows has no width.
        fits = len(shape) == len(self.input.shape) and all(
            expected in (ANY_SIZE, size) for size, expected in zip(shape, self.input.shape, strict=True)
        )
        if dtype != self.input.dtype or not fits:
            raise ArgumentError(f"x is {Spec(dtype, shape)}; the pipeline {call.op} takes {self.input}")
        return Call(Chain.op, freeze(self.arguments), {"x": Tensor(dtype, shape, x.data), **self.tensors}, call.columns)

    def outputs(self) -> dict[str, Spec]:
        """With ANY_SIZE wherever a size follows a free axis of x."""
        plans = [
            make_plan(Chain.op, freeze(self.arguments), self._specs(size), Backend.operand_dtypes)
            for size in (1, 1 << 7, 3)
        ]
        outputs = {}
        for (name, spec, _), *others in zip(*(plan.outputs for plan in plans), strict=True):
            sizes = zip(spec.shape, *(other[1].shape for other in others), strict=True)
            outputs[name] = Spec(spec.dtype, tuple(each[0] if len(set(each)) == 1 else ANY_SIZE for each in sizes))
        return outputs

    def row_grain(self) -> int:
        rule = row_rule(parse_op(Chain.op, freeze(self.arguments), self._specs(1)), len(self.input.shape))
        return WHOLE if rule.followers or self.input.shape[:1] != (ANY_SIZE,) else rule.grain

    def _specs(self, any_size: int) -> dict[str, Spec]:
        return {"x": self.example(any_size)} | {path: tensor.spec for path, tensor in self.tensors.items()}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would quietly overwrite."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for key, _ in node.value:
            if keys.count(key.value) > 1:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.2's plain scalars. PyYAML has 1.1's, where 1e-5 is text, 010 is eight and 2020-13-01 is an error.
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d{1,30}",
    "float": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def _require_keys(what: str, value: Any, required: set[str], optional: set[str]) -> None:
    if not isinstance(value, dict) or not required <= value.keys() <= required | optional:
        found = f"has the keys {show(list(value))}" if isinstance(value, dict) else f"is {show(value)}"
        raise ArgumentError(
            f"{what} {found}; expected {', '.join([*sorted(required), *(f'[{key}]' for key in optional)])}"
        )


def _stored_tensor(path: Path | None, name: str) -> Tensor:
    if path is None:
        raise ArgumentError(f"{show(name)} names a tensor, but the pipeline has no tensors file")
    with path.open("rb") as file:
        entry = safetensors.find(safetensors.read_header(file)[0], name)
        file.seek(entry.start)
        return Tensor(*entry.spec(), np.fromfile(file, np.uint8, entry.stop - entry.start))


def _pipeline(name: object, entry: Any, folder: Path) -> Pipeline:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in OPS:
        raise ArgumentError("expected a name of up to 64 letters, digits, '_', '-' and '.' that is not an op's")
    _require_keys("it", entry, {"input", "steps"}, {"tensors"})
    _require_keys("input", entry["input"], {"dtype", "shape"}, set())
    dtype, shape = entry["input"]["dtype"], entry["input"]["shape"]
    Spec.parse(dtype, [1 if size == ANY_SIZE else size for size in shape] if isinstance(shape, list) else shape)
    path = folder / str(entry["tensors"]) if entry.get("tensors") else None
    if path:
        with path.open("rb") as file:
            try:
                safetensors.read_header(file)
            except QuantwireError as error:
                raise error.within(str(path)) from None
    # Through JSON, so that steps which share a YAML anchor become separate objects.
    arguments = {"steps": literal(freeze(entry["steps"]))}
    inline = tensor_reader({})
    tensors = separate(
        Chain.op, arguments, lambda value: _stored_tensor(path, value) if isinstance(value, str) else inline(value)
    )
    pipeline = Pipeline(arguments, tensors, Spec(dtype, tuple(shape)))
    pipeline.outputs()
    return pipeline


def load_pipelines(path: Path | None) -> dict[str, Pipeline]:
    if path is None:
        return {}
    try:
        document = yaml.load(path.read_bytes(), _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartError(f"cannot read the pipelines file {path}: {error}") from None
    if not isinstance(document, dict):
        raise StartError(f"{path} holds {show(document)}; expected pipelines by name")
    pipelines = {}
    for name, entry in document.items():
        try:
            pipelines[name] = _pipeline(name, entry, path.parent)
        except (OSError, QuantwireError) as error:
            raise StartError(f"{path}: pipeline {show(name)}: {error}") from None
    return pipelines
