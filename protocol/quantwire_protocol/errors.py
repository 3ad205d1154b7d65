"""The exception tree. Each class carries the HTTP status and the `code` that it travels as."""

import reprlib
from typing import Self


class QuantwireError(Exception):
    """The root of everything that the SDK or the server refuses."""

    status = 500
    code = "internal"
    request_id: str | None = None
    """What a server's log has it under."""

    def within(self, place: str) -> Self:
        """The same error, saying where it happened."""
        placed = type(self)(f"{place}: {self}")
        vars(placed).update(vars(self))
        return placed


class MalformedError(QuantwireError):
    """The payload cannot be read."""

    status, code = 400, "malformed"


class AuthError(QuantwireError):
    """The API key is missing or wrong."""

    status, code = 401, "unauthorized"


class NotFoundError(QuantwireError):
    """No such op, pipeline or route."""

    status, code = 404, "not_found"


class TooLargeError(QuantwireError):
    """The call could never fit the server's limits: split it."""

    status, code = 413, "too_large"


class MediaTypeError(QuantwireError):
    """The server does not read this content type or content encoding."""

    status, code = 415, "unsupported_media_type"


class ArgumentError(QuantwireError):
    """The payload was read, but the op does not take these arguments."""

    status, code = 422, "bad_arguments"


class StartError(ArgumentError):
    """The engine or the server cannot start with these settings, this device or these pipelines."""


class UnavailableError(QuantwireError):
    """The server is full, warming up or draining: try again."""

    status, code = 503, "unavailable"


class TransportError(QuantwireError):
    """No answer came: nothing listens, the connection broke or the time ran out."""

    status, code = 0, "transport"


def error_for(status: int, message: str, request_id: str | None = None) -> QuantwireError:
    """The error that a reply with this status stands for."""
    kinds = {kind.status: kind for kind in QuantwireError.__subclasses__()}
    error = kinds.get(status, QuantwireError)(message)
    error.status, error.request_id = status, request_id
    return error


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxtuple = 9
_brief.maxlevel = 2


def show(value: object) -> str:
    """A caller's value as it appears in a message: quoted, escaped and short."""
    return _brief.repr(value)
