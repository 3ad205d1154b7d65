"""An op's arguments as `--set` gives them."""

from pathlib import Path
from typing import Any

from quantwire.files import npy_header
from quantwire.files.tensor_file import in_safetensors
from quantwire_protocol import safetensors
from quantwire_protocol.codecs.json_values import literal
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.tensor import Tensor


class Settings:
    def __init__(self, settings: list[str]) -> None:
        self.arguments: dict[str, Any] = {}
        self.files: list[Path] = []
        """Those that the arguments were read from."""
        for setting in settings:
            name, equals, value = (part.strip() for part in setting.partition("="))
            if name == "column":
                raise ArgumentError("column is not an argument of an op; give it as --column")
            if not equals or name in self.arguments or name in ("op", "out", "x"):
                raise ArgumentError(f"cannot use --set {show(setting)}; expected NAME=VALUE, once for each argument")
            self.arguments[name] = self._with_files(self._with_files(literal(value)))

    def _with_files(self, value: Any) -> Any:
        """Reads each `@file` reference, in a chain's steps too."""
        if isinstance(value, list) and all(isinstance(step, dict) for step in value):
            return [{name: self._with_files(each) for name, each in step.items()} for step in value]
        if not (isinstance(value, str) and value.startswith("@")):
            return value
        if value.endswith(".json"):
            return literal(self._path(value).read_text("utf-8-sig", "replace"))
        return npy_header.read(self._path(value)).tensor.rows() if value.endswith(".npy") else self._stored(value)

    def _path(self, reference: str) -> Path:
        self.files.append(Path(reference[1:]).expanduser())
        return self.files[-1]

    def _stored(self, reference: str) -> Tensor:
        stem, suffix, name = reference.partition(".safetensors")
        if not suffix:
            raise ArgumentError(f"cannot read {show(reference)}; expected @FILE.npy or @FILE.safetensors:TENSOR")
        with (path := self._path(stem + suffix)).open("rb") as file:
            header = safetensors.read_header(file)
        name = name.removeprefix(":") or (next(iter(header.entries)) if len(header.entries) == 1 else "")
        return in_safetensors(path, name, header.find(name)).rows()
