"""Finds the program for a call. Calls that differ only in their row count and their numbers share one."""

from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from quantwire_kernels.backends.base import Backend, Program
from quantwire_kernels.binding import Binding
from quantwire_kernels.planning.planner import make_plan
from quantwire_kernels.sizes import ROWS, DependsOnRowsError, Size, blocks_in, size_at
from quantwire_protocol.call import Call, Signature, parse_op, stand_ins, without_numbers
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.ops.rows import RowRule, row_rule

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
def _rule_of_ranks(op: str, arguments: str, ranks: tuple[tuple[str, int, int], ...]) -> RowRule:
    """Takes each tensor's path, its rank, and its leading size up to several."""
    tensors = stand_ins(tuple((path, "", (leading,) * rank) for path, rank, leading in ranks))
    parsed = parse_op(op, arguments, tensors)
    if "x" not in tensors:
        raise ArgumentError("x is missing")
    return row_rule(parsed, len(tensors["x"].shape))


def rule_of(op: str, arguments: str, signature: Signature) -> RowRule:
    """Refuses what the op's model does."""
    ranks = [(path, len(shape), min(shape[0], _SEVERAL) if shape else 0) for path, _, shape in signature]
    return _rule_of_ranks(op, arguments, tuple(ranks))


def _leading(signature: Signature) -> dict[str, int]:
    return {path: shape[0] if shape else 0 for path, _, shape in signature}


class _Shared(NamedTuple):
    program: Program
    leading: list[Size]
    """The first size that it takes of each tensor."""


def _leading_sizes(kind: Kind, rows: int) -> list[Size]:
    """Those that follow x's rows are said to."""
    covered = rule_of(kind.op, kind.arguments, kind.signature).followers | dict.fromkeys(
        ["x", *(kind.columns or ())], 1
    )
    return [
        blocks_in(ROWS, covered[path]) if path in covered and size == -(-rows // covered[path]) else size
        for path, size in _leading(kind.signature).items()
    ]


class Programs:
    """Safe across threads: at worst, two of them make the same plan."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._shared: dict[Hashable, _Shared] = {}

    def bind(self, kind: Kind) -> tuple[Program, Binding]:
        op, arguments, signature, columns = kind
        arguments, numbers = without_numbers(op, arguments)
        rows, leading, rest = 0, [], []
        for path, dtype, shape in signature:
            leading.append(size := shape[0] if shape else 0)
            rest.append((path, dtype, shape[1:], size > 1, len(shape)))
            rows = size if path == "x" else rows
        key = op, arguments, columns, *rest
        try:
            shared = self._shared.get(key)
            if not (shared and [size_at(size, rows) for size in shared.leading] == leading):
                shared = self._shared.get((key, *leading)) or self._share(kind._replace(arguments=arguments), key, rows)
            return shared.program, Binding(shared.program.plan, rows, numbers)
        except ArgumentError:  # As it came, so that a refusal has the caller's own numbers.
            program = self._load(kind)
            return program, Binding(program.plan)

    def _share(self, kind: Kind, key: Hashable, rows: int) -> _Shared:
        """For any number of rows if it can be, and otherwise for these. Only what is valid is kept."""
        exact, program = list(_leading(kind.signature).values()), None
        if rows >= _SEVERAL:
            leading = _leading_sizes(kind, rows)
            pairs = zip(kind.signature, leading, strict=True)
            signature = tuple((path, dtype, shape and (size, *shape[1:])) for (path, dtype, shape), size in pairs)
            with suppress(ArgumentError, DependsOnRowsError):
                program = self._load(kind._replace(signature=signature))
        if program is None:
            program, leading, key = self._load(kind), exact, (key, *exact)
        if len(self._shared) >= MAX_PROGRAMS:
            self._shared.clear()
        shared = self._shared[key] = _Shared(program, leading)
        return shared

    def _load(self, kind: Kind) -> Program:
        return self._backend.load(make_plan(kind.stand_in(), self._backend.operand_dtypes))
