"""Reads the YAML file that names pipelines."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from quantwire_kernels.engine.pipelines import ANY_SIZE, Pipeline
from quantwire_protocol import safetensors
from quantwire_protocol.call import Call, freeze, number_paths, separate, with_numbers
from quantwire_protocol.codecs.json_text import tensor_reader
from quantwire_protocol.codecs.json_values import literal
from quantwire_protocol.errors import ArgumentError, QuantwireError, StartError, show
from quantwire_protocol.ops import OPS, Chain
from quantwire_protocol.tensor import Spec, Tensor

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class _Input(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    dtype: str
    shape: list[int]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    input: _Input
    steps: Any
    tensors: str | None = None


class _Constructor(SafeConstructor):
    """Only plain decimals are numbers, so that names such as 2024-01-15, 2024_01 and 0x1f stay names."""

    def decimal_or_text(self, node: Any) -> object:
        if re.fullmatch(r"[-+]?\d{1,30}", node.value):
            return int(node.value)
        return node.value if "_" in node.value else literal(node.value)


for _tag in ("int", "float", "timestamp"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.decimal_or_text)


class _TensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            try:
                self._header = safetensors.read_header(file)
            except QuantwireError as error:
                raise error.within(str(path)) from None

    def read(self, name: str) -> Tensor:
        entry = self._header.find(name)
        data = np.fromfile(self._path, np.uint8, entry.stop - entry.start, offset=entry.start)
        return Tensor(*entry.spec(), data)


def _pipeline(name: object, given: object, folder: Path) -> Pipeline:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in OPS:
        raise ArgumentError("expected a name of up to 64 letters, digits, '_', '-' and '.' that is not an op's")
    try:
        entry = _Entry.model_validate(given)
    except ValidationError as failure:
        problems = [f"{'.'.join(map(str, error['loc'])) or 'it'}: {error['msg']}" for error in failure.errors()]
        raise ArgumentError(f"{'; '.join(problems)}; expected input, steps and, if needed, tensors") from None
    Spec.parse(entry.input.dtype, [1 if size == ANY_SIZE else size for size in entry.input.shape])
    file = _TensorsFile(folder / entry.tensors) if entry.tensors else None

    def read(value: object) -> Tensor:
        if not isinstance(value, str):
            return tensor_reader({})(value)
        if file is None:
            raise ArgumentError(f"{show(value)} names a tensor, but the pipeline has no tensors file")
        return file.read(value)

    # Through JSON, so that steps which share a YAML anchor become separate objects.
    arguments = {"steps": literal(freeze(entry.steps))}
    tensors = separate(Chain.op, arguments, read)
    chain = Call(Chain.op, freeze(arguments), tensors)
    chain = with_numbers(chain, number_paths(chain))
    pipeline = Pipeline(literal(chain.arguments), chain.tensors, Spec(entry.input.dtype, tuple(entry.input.shape)))
    pipeline.outputs()
    pipeline.verify()
    return pipeline


def load_pipelines(path: Path | None) -> dict[str, Pipeline]:
    if path is None:
        return {}
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        document = yaml.load(path.read_bytes()) or {}
    except (OSError, YAMLError) as error:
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
