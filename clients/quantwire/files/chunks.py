"""Runs an op over a tensor that lies in a file, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from quantwire import arrays, calls, splitting
from quantwire.files.overlap import overlapped
from quantwire.files.run import PIECE_BYTES, FileRun
from quantwire.files.tensor_file import TensorFile
from quantwire_protocol.codecs.document import read_call
from quantwire_protocol.tensor import Shape, Tensor, Tensors


def results(run: FileRun, x: TensorFile, sibling: Callable[[str], TensorFile], share: float) -> Iterator[Tensors]:
    """Outputs to write one after another. `share` is x's part of the whole run."""

    def resolve(value: Any) -> TensorFile | Tensor:
        return sibling(value) if isinstance(value, str) else arrays.to_tensor(value)

    transport = run.transport
    calls.refuse_reserved(run.arguments)
    call = read_call(run.op, calls.plain(run.op, run.arguments), resolve)
    tensors: dict[str, Any] = {"x": x, **call.tensors}
    call = call._replace(tensors=tensors)
    rule = transport.drive(splitting.rule_for(transport, call))
    splitter = splitting.RowSplitter(call, rule, PIECE_BYTES, on_whole_bytes=True)

    def pieces() -> Iterator[splitting.Piece]:
        for sent in overlapped(lambda span: transport.drive(splitter.send(transport, span)), splitter.spans()):
            yield from sent
            rows = sum(piece.rows for piece in sent)
            run.advance(rows, share * rows / max(splitter.rows, 1))

    return splitting.in_order(pieces(), rule.outputs)


def lengthened(shape: Shape | None, more: Tensor) -> Shape:
    return more.shape if shape is None else (shape[0] + more.shape[0], *more.shape[1:])
