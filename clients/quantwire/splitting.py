"""Cuts a call along x's rows wherever that cannot change the result, and puts the pieces' outputs together.

Arrays, batches, tables and files all go this way. A call's tensors need only a `shape`, a `spec` and `rows`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from quantwire.transports.base import Flow, Transport
from quantwire_protocol.call import Call, number_paths, parse_op, with_numbers
from quantwire_protocol.errors import TooLargeError
from quantwire_protocol.merging import Summary, summing
from quantwire_protocol.ops import OPS, by_rows
from quantwire_protocol.ops.rows import RowRule, row_rule
from quantwire_protocol.tensor import WHOLE, Tensor, Tensors, end_to_end

T = TypeVar("T")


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
        names, grain = described.get("outputs", ()), described.get("row_grain") or described.get("merged_row_grain")
        rule = RowRule(grain or WHOLE, {}, summing(names) or by_rows(*names))
    return rule._replace(followers=rule.followers | dict.fromkeys(call.columns or (), 1))


class Splitter(ABC, Generic[T]):
    """Safe across threads."""

    are_rows_alike = True
    """If they are, it remembers how many proved too many."""

    def __init__(self, rows: int, grain: int | None, most: int) -> None:
        self.rows, self._grain = rows, grain
        self._most_rows = self._whole_grains(most)

    @abstractmethod
    def send_once(self, transport: Transport, span: range) -> Flow[T]: ...

    def spans(self, rows: range | None = None, most: int = 0) -> list[range]:
        """At least one, even without rows."""
        rows, most = range(self.rows) if rows is None else rows, most or self._most_rows
        return [rows[start : start + most] for start in range(0, max(len(rows), 1), most)]

    def send(self, transport: Transport, span: range) -> Flow[list[T]]:
        half = 0
        if len(span) <= self._most_rows:
            try:
                return [(yield from self.send_once(transport, span))]
            except TooLargeError:
                if (half := self._whole_grains(-(-len(span) // 2))) >= len(span):
                    raise
                if self.are_rows_alike:
                    self._most_rows = min(self._most_rows, half)
        pieces = []
        for part in self.spans(span, half):
            pieces += yield from self.send(transport, part)
        return pieces

    def _whole_grains(self, rows: int) -> int:
        return max(self.rows, 1) if self._grain is WHOLE else max(rows // self._grain, 1) * self._grain


class RowSplitter(Splitter[Piece]):
    def __init__(self, call: Call, rule: RowRule, piece_bytes: int, *, on_whole_bytes: bool = False) -> None:
        """With `on_whole_bytes`, the bytes of 4-bit pieces can be read and written end to end."""
        x = call.tensors["x"]
        self._call, self._followers = call, {"x": 1, **rule.followers}
        rows = x.shape[0] if x.shape else 1
        # A tensor of the wrong length goes whole, to be refused.
        fits = all(call.tensors[path].shape[:1] == (-(-rows // n),) for path, n in self._followers.items())
        grain = WHOLE if rule.grain is WHOLE or not fits else rule.grain * (2 if on_whole_bytes else 1)
        super().__init__(rows, grain, piece_bytes * rows // max(x.spec.nbytes, 1))

    def send_once(self, transport: Transport, span: range) -> Flow[Piece]:
        (outputs,) = yield from transport.send(self._cut(span))
        return Piece(len(span), outputs)

    def _cut(self, span: range) -> Call:
        def part(path: str) -> range | None:
            covers = self._followers.get(path) if len(span) < self.rows else None
            return range(span.start // covers, -(-span.stop // covers)) if covers else None

        return self._call._replace(tensors={path: each.rows(part(path)) for path, each in self._call.tensors.items()})


def in_order(pieces: Iterable[Piece], outputs: Collection[str]) -> Iterator[Tensors]:
    """Each piece's outputs, as they come. Or, if they sum up their rows, once for all the pieces."""
    if not (combines := summing(outputs)):
        yield from (piece.outputs for piece in pieces)
        return
    summary = Summary(combines)
    for piece in pieces:
        summary.add(*piece)
    yield summary.result()


def _end_to_end(parts: list[Tensor]) -> Tensor:
    return end_to_end(parts, parts[0].shape and (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))


def send_in_pieces(transport: Transport, call: Call, refusal: TooLargeError) -> Flow[Tensors]:
    """The outputs of a call without items that has been refused as too large."""
    if "x" not in call.tensors:
        raise refusal
    rule = yield from rule_for(transport, call)
    splitter = RowSplitter(call, rule, -(-call.tensors["x"].spec.nbytes // 2))
    if len(splitter.spans()) == 1:
        raise refusal
    pieces = yield from splitter.send(transport, range(splitter.rows))
    parts = list(in_order(pieces, rule.outputs))
    return {name: _end_to_end([part[name] for part in parts]) for name in pieces[0].outputs}


def send_whole(transport: Transport, call: Call, into: Tensor | None = None) -> Flow[Tensors]:
    """The outputs of a call without items, in one piece if it fits."""
    try:
        return (yield from transport.send(call, into))[0]
    except TooLargeError as refusal:
        return (yield from send_in_pieces(transport, call, refusal))
