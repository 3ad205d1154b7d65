"""Coverage-guided fuzzing of the binary and /v2 codecs, through the planner and the CPU kernels.

pip install atheris && python -m tests.support.fuzz -max_total_time=600
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(
    include=["quantwire_protocol", "quantwire_kernels"], exclude=["quantwire_kernels.backends.cpu"]
):
    from quantwire_kernels.backends.choose import tuned_backend
    from quantwire_kernels.engine.engine import Engine
    from quantwire_protocol.codecs import binary, kserve
    from quantwire_protocol.codecs.base import Request, unmetered
    from quantwire_protocol.errors import QuantwireError
    from quantwire_protocol.ops import OPS

ENGINE = Engine(tuned_backend("cpu"))
NAMES = list(OPS)


def serve(data):
    """A byte for the op and the codec, the JSON, then a zero byte and the payload; the lengths are filled in."""
    if not data:
        return
    header, _, payload = data[1:].partition(b"\0")
    op, is_v2 = NAMES[data[0] // 2 % len(NAMES)], data[0] % 2
    body = (b"" if is_v2 else len(header).to_bytes(8, "little")) + header + payload
    request = Request(op, np.frombuffer(body, np.uint8), {kserve.HEADER_LENGTH: b"%d" % len(header)})
    decoding = (kserve if is_v2 else binary).decode(request)
    with suppress(QuantwireError):
        exchange = unmetered(decoding)
        if ENGINE.plan(exchange.call).memory_bytes() < 1 << 20:
            exchange.encode(ENGINE.run(exchange.call))


def seeds():
    for index, op in enumerate(OPS.values()):
        given = {name: value for name, value in op.example.items() if name != "x"}
        dtype, size = ("int8", 6) if isinstance(op.example["x"], dict) else ("float32", 24)
        entry = {
            "name": "x",
            "datatype": kserve.DATATYPES[dtype],
            "shape": [2, 3],
            "parameters": {"binary_data_size": size},
        }
        x = {"dtype": dtype, "shape": [2, 3], "offset": 0}
        defaults = {name: field.default for name, field in op.model_fields.items() if not field.is_required()}
        for arguments in (given, defaults | given, given | {"block_size": [2, 2], "dtype": "uint4"}):
            documents = [
                {"x": x, **arguments},
                {"inputs": [entry], "parameters": arguments, "outputs": [{"name": "y"}]},
                {"batch": [{"x": x}], **arguments},
            ]
            for is_v2, document in zip((0, 1, 0), documents, strict=True):
                yield bytes([2 * index + is_v2]) + json.dumps(document).encode() + b"\0" + bytes(range(size))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], serve)
        atheris.Fuzz()
