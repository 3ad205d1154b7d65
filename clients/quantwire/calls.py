"""Builds requests, reads replies and decides on retries, without doing any I/O.

Each call is a generator that yields a request to send or a time to sleep. `Client` and `AsyncClient` only drive it.
"""

import json
import random
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import numpy as np
from pydantic_core import to_json

from quantwire import arrays
from quantwire_protocol.codecs import BINARY, JSON, Part, binary, json_text
from quantwire_protocol.codecs.json_values import load_object
from quantwire_protocol.errors import ArgumentError, QuantwireError, TransportError, error_for, show
from quantwire_protocol.tensor import Bytes, Tensors

T = TypeVar("T")
FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 0.1, 4.0
_CODECS: dict[str, tuple[Any, str]] = {"binary": (binary, BINARY), "base64": (json_text, JSON)}


class Request(NamedTuple):
    path: str
    content_type: str | None
    """None for a GET."""
    parts: Sequence[Part]
    deadline: float


class Response(NamedTuple):
    status: int
    body: Bytes
    retry_after: str | None = None


Flow = Generator[Request | float, Response | TransportError | None, T]


def write_document(document: Mapping[str, Any], writer: binary.Writer | json_text.Writer) -> list[Part]:
    try:
        return writer.finish(to_json(document, fallback=arrays.json_default(writer.describe)))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"cannot send these arguments: {error}") from None


def op_path(op: str) -> str:
    if not isinstance(op, str):
        raise ArgumentError(f"the op is {show(op)}; expected its name")
    return f"/v1/ops/{op if op.isascii() and op.isidentifier() else quote(op, safe='', errors='replace')}"


def _refusal(response: Response) -> tuple[QuantwireError, bool]:
    """The error, and whether another try may go better."""
    try:
        document = json.loads(response.body.tobytes())
        return error_for(response.status, document["error"]), response.status == 503
    except (ValueError, KeyError, TypeError):  # Not the server's own words, but a proxy's.
        found = show(response.body[:200].tobytes().decode(errors="replace"))
        return error_for(response.status, f"HTTP {response.status}: {found}"), response.status >= 500


class Session:
    def __init__(self, timeout: float | None, retries: int, encoding: str) -> None:
        if encoding not in _CODECS:
            raise ArgumentError(f"encoding is {show(encoding)}; expected binary or base64")
        self._timeout = 1e6 if timeout is None else timeout
        self._retries = retries
        self._codec, self._content_type = _CODECS[encoding]

    def fetch(self, path: str, content_type: str | None = None, parts: Sequence[Part] = ()) -> Flow[Bytes]:
        """Ops change nothing on the server, so any of them may be sent again."""
        request = Request(path, content_type, parts, time.monotonic() + self._timeout)
        attempt = 0
        while True:
            response = yield request
            if isinstance(response, Response) and response.status == 200:
                return response.body
            pause = min(FIRST_BACKOFF_SECONDS * 2 ** min(attempt, 16), LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
            if isinstance(response, Response):
                error, may_retry = _refusal(response)
                if response.retry_after and response.retry_after.isdecimal():
                    pause += int(response.retry_after)
            else:
                error, may_retry = response or TransportError(), True
            if not may_retry or attempt >= self._retries or time.monotonic() + pause >= request.deadline:
                raise error
            attempt += 1
            yield pause

    def _call(self, op: str, document: Mapping[str, Any]) -> Flow[list[Tensors]]:
        body = yield from self.fetch(op_path(op), self._content_type, write_document(document, self._codec.Writer()))
        return self._codec.read_outputs(body)  # type: ignore[no-any-return]

    def run(self, op: str, x: Any, arguments: Mapping[str, Any], out: Any = None) -> Flow[dict[str, Any]]:
        if out is not None:
            arrays.require_writable(out)
        if "batch" in arguments:
            raise ArgumentError("batch is not an argument; use the batch method")
        sent = np.asarray(x) if isinstance(x, np.generic) else x
        (outputs,) = yield from self._call(op, {"x": sent, **arrays.plain(op, arguments)})
        # The reply is whole before `out` is touched, so a retry can never see a half-written input.
        return {
            name: arrays.write_into(out, tensor) if name == "y" and out is not None else arrays.like(x, tensor)
            for name, tensor in outputs.items()
        }

    def unpacked(self, op: str, x: Any, arguments: Mapping[str, Any], out: Any) -> Flow[Any]:
        """`y`, or a tuple of `y` and the further outputs."""
        outputs = yield from self.run(op, x, arguments, out)
        return outputs["y"] if len(outputs) == 1 else tuple(outputs.values())

    def batch(
        self, op: str, items: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]
    ) -> Flow[list[dict[str, Any]]]:
        items = list(items)
        for index, item in enumerate(items):
            if not isinstance(item, Mapping):
                raise ArgumentError(
                    f'batch item {index} is a {type(item).__name__}; expected a dict such as {{"x": array}}'
                )
        results = yield from self._call(
            op, {"batch": [arrays.plain(op, item) for item in items], **arrays.plain(op, arguments)}
        )
        return [
            {name: arrays.like(item.get("x", arguments.get("x")), tensor) for name, tensor in outputs.items()}
            for item, outputs in zip(items, results, strict=True)
        ]

    def offered(self) -> Flow[dict[str, Any]]:
        return load_object((yield from self.fetch("/v1/ops")).tobytes())
