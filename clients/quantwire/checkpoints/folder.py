"""A checkpoint folder as it is read: its config, its tensors in whichever shard, and its other files."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from quantwire.files.tensor_file import TensorFile, in_safetensors
from quantwire_protocol import safetensors
from quantwire_protocol.errors import ArgumentError, MalformedError, QuantwireError, show
from quantwire_protocol.weights import FLOAT_FORMATS

CONFIG, INDEX, ONE_SHARD = "config.json", "model.safetensors.index.json", "model.safetensors"
DTYPE_KEYS, WEIGHTS_KEY = ("dtype", "torch_dtype"), "transformers_weights"
# Other copies of the weights, and what describes the format that is being left. A loader might prefer them.
_STALE = re.compile(
    r"model\.safetensors|.*\.safetensors\.index\.json|(pytorch_model|tf_model|flax_model|rust_model|consolidated).*"
    r"|.*\.(gguf|onnx|onnx_data)|original|onnx|openvino|coreml|metal"
    r"|(hf_quant|quant|quantize|quantization)_config\.json|recipe\.yaml"
)
_TOOLS_FOLDERS = (".git", ".cache")


class Stored(NamedTuple):
    """A tensor in a shard."""

    name: str
    path: Path
    entry: safetensors.Entry

    @property
    def dtype(self) -> str:
        """Or its code, if no op takes it."""
        return safetensors.DTYPES.get(self.entry.code, self.entry.code)

    @property
    def nbytes(self) -> int:
        return self.entry.stop - self.entry.start

    def file(self) -> TensorFile:
        return in_safetensors(self.path, self.name, self.entry)


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise MalformedError(f"{path} holds {show(document)}; expected an object")
    return document


def _read_header(path: Path) -> safetensors.Header:
    if not path.is_file():
        raise ArgumentError(f"the shard {path} is missing; finish the download")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise MalformedError(f"{path} is a Git LFS pointer; fetch the file with: git lfs pull")
        file.seek(0)
        try:
            return safetensors.read_header(file)
        except QuantwireError as error:
            raise error.within(str(path)) from None


def _own_file(name: object, named_in: str, suffixes: tuple[str, ...]) -> str:
    if not isinstance(name, str) or Path(name).name != name or not name.endswith(suffixes):
        raise MalformedError(f"{named_in} names {show(name)}; expected a shard in its folder")
    return name


def parts_of(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The configs within it, such as `text_config`."""
    return {name: part for name, part in config.items() if name.endswith("_config") and isinstance(part, dict)}


def is_checkpoint(path: Path) -> bool:
    return (path / CONFIG).is_file() and any(path.glob("*.safetensors"))


class Checkpoint:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            kind = "is a file; give its folder" if path.exists() else "is not a folder; download a hub's model first"
            raise ArgumentError(f"{path} {kind}")
        if not (path / CONFIG).is_file():
            hint = "; the checkpoint is a folder under snapshots" if (path / "snapshots").is_dir() else ""
            raise ArgumentError(f"{path} has no {CONFIG}, which says what its tensors are{hint}")
        self.path, self.config = path, read_json(path / CONFIG)
        self.tensors: dict[str, Stored] = {}
        self.metadata: dict[str, dict[str, str]] = {}
        """Of each shard."""
        first = self._weights_file()
        indexed = self._index(first) if first.endswith(".json") else {}
        for shard in sorted(set(indexed.values())) or [first]:
            header = _read_header(path / shard)
            self.metadata[shard] = header.metadata
            for name, entry in header.entries.items():
                if name in self.tensors:
                    raise MalformedError(f"{show(name)} is in both {self.tensors[name].path.name} and {shard}")
                self.tensors[name] = Stored(name, path / shard, entry)
        if missing := sorted(indexed.keys() - self.tensors.keys()):
            raise MalformedError(f"{first} lists {show(missing[0])}, which no shard holds")

    def _weights_file(self) -> str:
        """A shard or an index, as transformers chooses it."""
        if (named := self.config.get(WEIGHTS_KEY)) is not None:
            return _own_file(named, CONFIG, (".safetensors", ".safetensors.index.json"))
        for name in (ONE_SHARD, INDEX):
            if os.path.lexists(self.path / name):
                return name
        raise ArgumentError(f"{self.path} has neither {ONE_SHARD} nor {INDEX}; only safetensors weights are read")

    def _index(self, name: str) -> dict[str, str]:
        """Each tensor's shard."""
        shards = read_json(self.path / name).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise MalformedError(f"{name} has no weight_map")
        return {tensor: _own_file(shard, name, (".safetensors",)) for tensor, shard in shards.items()}

    @property
    def configs(self) -> list[dict[str, Any]]:
        return [self.config, *parts_of(self.config).values()]

    @property
    def model_type(self) -> str | None:
        return None if (found := self.config.get("model_type")) is None else str(found)

    @cached_property
    def dtype(self) -> str:
        """What a loader gives its floats."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.nbytes
        declared = [config.get(key) for config in self.configs for key in DTYPE_KEYS]
        found = [dtype for dtype, _ in sizes.most_common()]
        return next(str(dtype) for dtype in (*declared, *found, "bfloat16") if dtype in FLOAT_FORMATS)

    def _others(self) -> list[Path]:
        own = {CONFIG, INDEX, *self.metadata, *_TOOLS_FOLDERS}
        return [path for path in sorted(self.path.iterdir()) if path.name not in own]

    def _is_stale(self, path: Path) -> bool:
        if (is_known := bool(_STALE.fullmatch(path.name))) or path.suffix != ".safetensors":
            return is_known
        with suppress(QuantwireError):  # Another copy of the weights has some of their modules.
            own = {name.rpartition(".")[0] for name in self.tensors}
            return any(name.rpartition(".")[0] in own for name in _read_header(path).entries)
        return False

    def stale_names(self) -> list[str]:
        return [path.name for path in self._others() if self._is_stale(path)]

    def other_files(self) -> list[Path]:
        """Within the folder: the tokenizer, and whatever else goes with the model."""
        kept = [path for path in self._others() if not self._is_stale(path)]
        return [file.relative_to(self.path) for path in kept for file in _files(path, (self.path.resolve(),))]


def _files(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise ArgumentError(f"{path} is not a regular file, or is a link to nothing")
    elif any(each.is_relative_to(path.resolve()) for each in above):
        raise ArgumentError(f"{path} links to a folder that holds it")
    else:
        for inner in sorted(path.iterdir()):
            yield from _files(inner, (*above, path.resolve()))
