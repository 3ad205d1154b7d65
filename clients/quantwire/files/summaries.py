"""An op that sums up its rows, over a file or a folder. Its outputs go to one safetensors file."""

from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

from quantwire_protocol import safetensors
from quantwire_protocol.merging import Summary, summing
from quantwire_protocol.ops import OPS, Chain, Combine
from quantwire_protocol.tensor import Tensors


class Summaries:
    """One for each column or tensor."""

    def __init__(self, combines: Mapping[str, Combine]) -> None:
        self._combines = combines
        self._by_name: dict[str, Summary] = {}

    @classmethod
    def of(cls, op: str, arguments: Mapping[str, Any], offered: Mapping[str, Any]) -> "Summaries | None":
        steps = arguments.get("steps")
        if op == Chain.op and isinstance(steps, list) and steps and isinstance(steps[-1], dict):
            op = str(steps[-1].get("op"))
        pipelines = {each["name"]: each["outputs"] for each in offered["pipelines"]}
        combines = summing(OPS[op].outputs if op in OPS else pipelines.get(op, ()))
        return cls(combines) if combines else None

    def add(self, name: str, pieces: Iterable[tuple[int, Tensors]]) -> None:
        summary = self._by_name.setdefault(name, Summary(self._combines))
        for rows, outputs in pieces:
            summary.add(rows, outputs)

    def write(self, file: BinaryIO) -> list[str]:
        """Returns the tensors' names, which start with their column's if there are several."""
        tensors = {
            output if len(self._by_name) == 1 else f"{name}_{output}": tensor
            for name, summary in self._by_name.items()
            for output, tensor in summary.result().items()
        }
        ordered = dict(
            sorted(tensors.items(), key=lambda item: item[1].dtype, reverse=True)
        )  # float64 first, to align.
        entries = {
            name: safetensors.Entry(safetensors.CODES[dtype], shape, 0, len(data))
            for name, (dtype, shape, data) in ordered.items()
        }
        file.writelines([safetensors.write_header(entries, {}), *(tensor.data.data for tensor in ordered.values())])
        return list(tensors)
