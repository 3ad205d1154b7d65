"""Cuts a call along x's rows wherever that cannot change the result, and puts the pieces' outputs together.

Arrays, tables and files all go this way. A call's tensors need only a `shape`, a `spec` and `rows`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from quantwire.transports.base import Flow, Transport
from quantwire_protocol.call import Call, number_paths, parse_op, with_numbers
from quantwire_protocol.errors import TooLargeError
from quantwire_protocol.ops import OPS, Combine, by_rows
from quantwire_protocol.ops.rows import RowRule, row_rule
from quantwire_protocol.tensor import WHOLE, Tensor, Tensors


class Piece(NamedTuple):
    rows: int
    outputs: Tensors


def rule_for(transport: Transport, call: Call) -> Flow[RowRule]:
    if call.op in OPS:
        plain = with_numbers(call, number_paths(call))
        rule = row_rule(parse_op(call.op, plain.arguments, plain.tensors), len(call.tensors["x"].shape))
    else:
        pipelines = (yield from transport.offered())["pipelines"]
        described: dict[str, Any] = next((each for each in pipelines if each["name"] == call.op), {})
        rule = RowRule(described.get("row_grain") or WHOLE, {}, by_rows(*described.get("outputs", ())))
    return rule._replace(followers=rule.followers | dict.fromkeys(call.columns or (), 1))


class Splitter:
    """Safe across threads. It remembers how many rows proved too many."""

    def __init__(self, call: Call, rule: RowRule, piece_bytes: int) -> None:
        x = call.tensors["x"]
        self._call, self._followers = call, {"x": 1, **rule.followers}
        self.rows = x.shape[0] if x.shape else 1
        # A tensor of the wrong length goes whole, to be refused.
        fits = all(call.tensors[path].shape[:1] == (-(-self.rows // n),) for path, n in self._followers.items())
        self._grain = WHOLE if rule.grain is WHOLE or not fits else 2 * rule.grain  # Whole bytes of 4 bits.
        self._most_rows = self._whole_grains(piece_bytes * self.rows // max(x.spec.nbytes, 1))

    def spans(self, rows: range | None = None) -> list[range]:
        """At least one, even without rows."""
        rows, most = range(self.rows) if rows is None else rows, self._most_rows
        return [rows[start : start + most] for start in range(0, max(len(rows), 1), most)]

    def send(self, transport: Transport, span: range) -> Flow[list[Piece]]:
        if len(span) <= self._most_rows:
            try:
                (outputs,) = yield from transport.send(self._cut(span))
                return [Piece(len(span), outputs)]
            except TooLargeError:
                if (half := self._whole_grains(len(span) // 2)) >= len(span):
                    raise
                self._most_rows = min(self._most_rows, half)
        pieces = []
        for part in self.spans(span):
            pieces += yield from self.send(transport, part)
        return pieces

    def _whole_grains(self, rows: int) -> int:
        return max(self.rows, 1) if self._grain is WHOLE else max(rows // self._grain, 1) * self._grain

    def _cut(self, span: range) -> Call:
        def part(path: str) -> range | None:
            covers = self._followers.get(path) if len(span) < self.rows else None
            return range(span.start // covers, -(-span.stop // covers)) if covers else None

        return self._call._replace(tensors={path: each.rows(part(path)) for path, each in self._call.tensors.items()})


def _merged(first: Piece, second: Piece, combines: Mapping[str, Combine]) -> Piece:
    """Of outputs that sum up their rows. Means and variances are float64 until the end."""
    rows, outputs = first.rows + second.rows, {}
    share = second.rows / rows
    for name in first.outputs:
        a, b = first.outputs[name].to_numpy(), second.outputs[name].to_numpy()
        match combines[name]:
            case Combine.MIN:
                merged = np.minimum(a, b)
            case Combine.MAX:
                merged = np.maximum(a, b)
            case Combine.MEAN:
                merged = a.astype(np.float64) * (1 - share) + b.astype(np.float64) * share
            case Combine.VARIANCE:
                (mean,) = (each for each in first.outputs if combines[each] is Combine.MEAN)
                gap = first.outputs[mean].to_numpy().astype(np.float64) - second.outputs[mean].to_numpy()
                merged = (a + gap * gap * share) * (1 - share) + b.astype(np.float64) * share
            case Combine.CONCATENATE | Combine.NEVER:
                raise AssertionError(f"{name} does not sum up its rows")
        outputs[name] = Tensor.from_numpy(np.asarray(merged))
    return Piece(rows, outputs)


def in_order(pieces: Iterable[Piece], combines: Mapping[str, Combine]) -> Iterator[Tensors]:
    """Each piece's outputs that go end to end, as they come. Last, those that sum up all the pieces."""
    total, dtypes = None, {}
    for piece in pieces:
        summing = {name: each for name, each in piece.outputs.items() if combines[name] is not Combine.CONCATENATE}
        yield {name: each for name, each in piece.outputs.items() if name not in summing}
        if summing:
            dtypes = {name: each.to_numpy().dtype for name, each in summing.items()}
            total = _merged(total, Piece(piece.rows, summing), combines) if total else Piece(piece.rows, summing)
    if total:
        yield {name: Tensor.from_numpy(each.to_numpy().astype(dtypes[name])) for name, each in total.outputs.items()}


def _end_to_end(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Tensor(parts[0].dtype, shape, np.concatenate([part.data for part in parts]))


def send_whole(transport: Transport, call: Call, into: Tensor | None = None) -> Flow[Tensors]:
    """The outputs of a call without items. If it is refused as too large, it goes in pieces."""
    try:
        (outputs,) = yield from transport.send(call, into)
        return outputs
    except TooLargeError:
        if "x" not in call.tensors:
            raise
        rule = yield from rule_for(transport, call)
        splitter = Splitter(call, rule, call.tensors["x"].spec.nbytes // 2)
        if len(splitter.spans()) == 1:
            raise
    pieces = yield from splitter.send(transport, range(splitter.rows))
    parts = list(in_order(pieces, rule.outputs))
    return {name: _end_to_end([part[name] for part in parts if name in part]) for name in pieces[0].outputs}
