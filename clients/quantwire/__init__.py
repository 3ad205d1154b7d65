"""The Quantwire SDK."""

from quantwire import ops
from quantwire.checkpoints.api import convert
from quantwire.client import AsyncClient, Client
from quantwire_protocol import VERSION as __version__  # noqa: F401
from quantwire_protocol.errors import (
    ArgumentError,
    AuthError,
    MalformedError,
    MediaTypeError,
    NotFoundError,
    QuantwireError,
    StartError,
    TooLargeError,
    TransportError,
    UnavailableError,
)

__all__ = [
    "ArgumentError",
    "AsyncClient",
    "AuthError",
    "Client",
    "MalformedError",
    "MediaTypeError",
    "NotFoundError",
    "QuantwireError",
    "StartError",
    "TooLargeError",
    "TransportError",
    "UnavailableError",
    "convert",
    "ops",
]
