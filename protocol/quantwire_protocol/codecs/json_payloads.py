"""Cuts base64 strings and long lists of numbers out of a JSON body, so that the parser sees only what is left."""

import re
from typing import NamedTuple

from quantwire_protocol.codecs.base import Part
from quantwire_protocol.codecs.json_values import MAX_JSON_BYTES, PARSED_BYTES_PER_JSON_BYTE, require_short_json
from quantwire_protocol.codecs.number_lists import parsing_bytes
from quantwire_protocol.errors import MalformedError, TooLargeError
from quantwire_protocol.ops import OPS

MAX_LIST_BYTES = 64 << 20
_SHORTEST_CUT_LIST = 256
_WINDOW_BYTES = 256 << 10
_TENSOR_KEYS = "|".join(sorted({"x", "values", "data"}.union(*(op.tensor_arguments for op in OPS.values()))))
# Within a string a quote follows a backslash, so these keys cannot be part of one.
_PAYLOAD = re.compile(
    rb'"(?:data"\s*:\s*"|(?:steps\.\d+\.)?(?:%b)"\s*:\s*\[(?=[^:{}]{%d}))' % (_TENSOR_KEYS.encode(), _SHORTEST_CUT_LIST)
)
_LAST_KEY = re.compile(rb'"[^"]*"\s*\Z')

Payloads = dict[int | str, memoryview]
"""By what stands in the place of each: a number for a base64 string, and a list of one string for a list."""


class Split(NamedTuple):
    skeleton: bytes
    payloads: Payloads
    parsing_bytes: int
    """The memory that reading it takes, beyond what base64 decodes to."""


def _find_any(body: memoryview, start: int, marks: bytes) -> int:
    """The body's length if there is none. A view has no `find` of its own."""
    step = 1024
    while start < len(body):
        window = body[start : start + step].tobytes()
        if found := [at for mark in marks if (at := window.find(mark)) >= 0]:
            return start + min(found)
        start, step = start + step, min(step * 4, _WINDOW_BYTES)
    return len(body)


def _end_of_list(body: memoryview, start: int) -> int | None:
    """A list without objects in it ends shortly before the next key does, or the object around it."""
    stop = _find_any(body, start, b":{}")
    tail = max(start, stop - 4096)
    bracket = _LAST_KEY.sub(b"", body[tail:stop].tobytes()).rfind(b"]")
    return None if bracket < 0 or body[stop : stop + 1].tobytes() == b"{" else tail + bracket + 1


def split(body: memoryview) -> Split:
    pieces: list[Part] = []
    payloads: Payloads = {}
    kept = searched = size = list_bytes = 0
    while match := _PAYLOAD.search(body, searched, kept + MAX_JSON_BYTES - size):
        start = searched = match.end() - 1
        if body[start] == ord('"'):
            if (stop := _find_any(body, start + 1, b'"') + 1) > len(body):
                raise MalformedError("invalid JSON: a data string never ends")
            payloads[start], stand_in = body[start + 1 : stop - 1], b"%d" % start
        elif end := _end_of_list(body[: start + MAX_LIST_BYTES - list_bytes + 4096], start):
            stop, list_bytes = end, list_bytes + end - start
            payloads[f"@{start}"], stand_in = body[start:stop], b'["@%d"]' % start
        elif len(body) - start > MAX_LIST_BYTES - list_bytes:
            list_bytes += len(body) - start
        else:
            continue
        if list_bytes > MAX_LIST_BYTES:
            raise TooLargeError(
                f"found over {MAX_LIST_BYTES} bytes of JSON numbers, which is the limit; "
                "send large tensors as base64 or in a binary encoding"
            )
        pieces += (body[kept:start], stand_in)
        size, kept, searched = size + start - kept, stop, stop
    require_short_json(size + len(body) - kept)
    skeleton = b"".join([*pieces, body[kept:]])
    lists = [text for key, text in payloads.items() if isinstance(key, str)]
    return Split(skeleton, payloads, len(skeleton) * PARSED_BYTES_PER_JSON_BYTE + parsing_bytes(lists))
