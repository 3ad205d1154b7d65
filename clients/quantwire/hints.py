"""The kinds of argument that the methods' types name."""

from collections.abc import Coroutine, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray

from quantwire_protocol.ops import Op


class TorchTensor(Protocol):
    """Torch need not be installed."""

    def detach(self) -> Any: ...

    def data_ptr(self) -> int: ...


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


class _HasItemSize(Protocol):
    """As NumPy's dtypes and torch's have."""

    @property
    def itemsize(self) -> int: ...


Torch = TypeVar("Torch", bound=TorchTensor)
_Result = TypeVar("_Result")

Array: TypeAlias = NDArray[Any]
Values: TypeAlias = SupportsArray | list[Any] | tuple[Any, ...] | dict[str, Any] | float
"""Anything that becomes a tensor."""
Number: TypeAlias = float | SupportsArray
"""A tensor of one element will do."""
DTypeObject: TypeAlias = type | _HasItemSize
Step: TypeAlias = Op | Mapping[str, Any]
Later: TypeAlias = Coroutine[Any, Any, _Result]
