"""The methods that take any op, written once. Each hands a flow to `_drive`, which `AsyncClient` makes a coroutine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from quantwire import batches, calls
from quantwire.transports.base import Flow, Transport

Result = TypeVar("Result")
Named = TypeVar("Named")
Batch = TypeVar("Batch")


class Methods(ABC, Generic[Result, Named, Batch]):
    transport: Transport
    """Not part of the stable interface."""

    @abstractmethod
    def _drive(self, flow: Flow[Any]) -> Any: ...

    def run(self, op: str, x: Any, *, out: Any = None, **arguments: Any) -> Named:
        """Any op or pipeline by name. Returns its outputs by name."""
        return self._drive(calls.run(self.transport, op, x, arguments, out))  # type: ignore[no-any-return]

    def batch(self, op: str, items: Sequence[Mapping[str, Any]], **arguments: Any) -> Batch:
        """Many tensors in one call. Each item holds tensor arguments, and all share the rest."""
        return self._drive(batches.run(self.transport, op, items, arguments))  # type: ignore[no-any-return]

    def table(
        self,
        op: str,
        table: Any,
        column: str | None = None,
        *,
        returns: Literal["pyarrow", "polars", "pandas"] = "pyarrow",
        **arguments: Any,
    ) -> Result:
        """Runs an op on a column of a pyarrow, Polars, pandas or DuckDB table."""
        from quantwire.tables import run_table  # pyarrow is slow to import.

        return self._drive(run_table(self.transport, op, table, column, arguments, returns))  # type: ignore[no-any-return]

    def ops(self) -> Named:
        """The ops, pipelines and limits."""
        return self._drive(self.transport.offered())  # type: ignore[no-any-return]
