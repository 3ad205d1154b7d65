"""Finds the program for a call. Calls that differ only in their row count and their numbers share one."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from quantwire_kernels.backends.base import Backend, Program
from quantwire_kernels.binding import Binding
from quantwire_kernels.planning.planner import make_plan
from quantwire_kernels.sizes import ROWS, DependsOnRowsError, blocks_in
from quantwire_protocol.call import Call, Signature, parse_op, stand_ins, without_numbers
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops.rows import row_rule

MAX_PROGRAMS = 1024
_SEVERAL = 2


class Kind(NamedTuple):
    """A call without its data."""

    op: str
    arguments: str
    signature: Signature
    columns: frozenset[str] | None

    def stand_in(self) -> Call:
        return Call(self.op, self.arguments, stand_ins(self.signature), columns=self.columns)


@lru_cache(MAX_PROGRAMS)
def _followers(op: str, arguments: str, ranks: tuple[tuple[str, int, int], ...]) -> dict[str, int]:
    """Takes each tensor's path, its rank, and its leading size up to several. Refuses what the op's model does."""
    tensors = stand_ins(tuple((path, "", (leading,) * rank) for path, rank, leading in ranks))
    parsed = parse_op(op, arguments, tensors)
    if "x" not in tensors:
        raise ArgumentError("x is missing")
    return {"x": 1, **row_rule(parsed, len(tensors["x"].shape)).followers}


def _with_any_rows(kind: Kind, followers: dict[str, int], rows: int) -> Kind:
    signature = []
    for path, dtype, shape in kind.signature:
        covers = 1 if kind.columns and path in kind.columns else followers.get(path)
        follows = covers and shape and shape[0] == -(-rows // covers)
        signature.append((path, dtype, (blocks_in(ROWS, covers), *shape[1:]) if follows else shape))
    return Kind(kind.op, kind.arguments, tuple(signature), kind.columns)


class Programs:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._shared = lru_cache(MAX_PROGRAMS)(self._load_if_possible)

    def bind(self, kind: Kind) -> tuple[Program, Binding]:
        with suppress(ArgumentError):
            if found := self._bind_shared(kind):
                return found
        program = self._load(kind)  # As it came, so that a refusal has the caller's own sizes and numbers.
        return program, Binding(program.plan)

    def _bind_shared(self, kind: Kind) -> tuple[Program, Binding] | None:
        arguments, numbers = without_numbers(kind.op, kind.arguments)
        shapes = {path: shape for path, _, shape in kind.signature}
        # Nothing is cached that has not been validated, which also bounds its size.
        ranks = tuple([(path, len(shape), min(shape[0], _SEVERAL) if shape else 0) for path, shape in shapes.items()])
        followers = _followers(kind.op, arguments, ranks)
        if kind.columns and not kind.columns <= shapes.keys():
            return None
        kind, rows = Kind(kind.op, arguments, kind.signature, kind.columns), shapes["x"][0] if shapes["x"] else 0
        program = self._shared(_with_any_rows(kind, followers, rows)) if rows >= _SEVERAL else None
        program = program or self._shared(kind)
        return (program, Binding(program.plan, rows, numbers)) if program else None

    def _load(self, kind: Kind) -> Program:
        return self._backend.load(make_plan(kind.stand_in(), self._backend.operand_dtypes))

    def _load_if_possible(self, kind: Kind) -> Program | None:
        try:
            return self._load(kind)
        except (ArgumentError, DependsOnRowsError):
            return None
