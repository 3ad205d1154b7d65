"""The codecs alone, and under mutation through the server."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantwire_protocol.codecs import binary, json_text, kserve
from quantwire_protocol.codecs.arrow import codec as table
from quantwire_protocol.codecs.base import Request
from tests.support.bodies import ARROW, BINARY, arrow_body, binary_body, encoded, fixed_lists, framed, inference_body
from tests.support.oracle import dtype_of

PATTERNS = np.arange(65536, dtype=np.uint16).reshape(256, 256)


def echoed(decode, body, headers=None):
    """The reply, had the op been the identity."""
    headers = {name.lower().encode(): value.encode() for name, value in (headers or {}).items()}
    decoding = decode(Request("scale", np.frombuffer(body, np.uint8), headers))
    with pytest.raises(StopIteration) as finished:
        while True:
            next(decoding)
    exchange = finished.value.value
    (x,) = (tensors["x"] for tensors in exchange.call.each())
    return x, b"".join(exchange.encode([{"y": x}]).parts)


@pytest.mark.parametrize(("dtype", "datatype"), [("float16", "FP16"), ("bfloat16", "BF16")])
def test_all_bit_patterns_cross_each_codec(dtype, datatype):
    x = PATTERNS.view(dtype_of(dtype))
    column = fixed_lists(x if dtype == "float16" else PATTERNS)
    schema = pa.schema([pa.field("x", column.type, metadata={"quantwire.dtype": dtype})])
    for arguments in (
        (binary.decode, binary_body(x)),
        (kserve.decode, *inference_body(x, datatype)),
        (table.decode, arrow_body(pa.table([column], schema=schema))),
    ):
        tensor, reply = echoed(*arguments)
        assert (tensor.dtype, tensor.data.tobytes()) == (dtype, x.tobytes())
        assert x.tobytes() in reply
    assert json.loads(echoed(json_text.decode, json.dumps({"x": encoded(x)}).encode())[1]) == {"y": encoded(x)}


X = np.arange(8, dtype=np.float32).reshape(2, 4)
STEPS = [{"op": "layer_norm", "weight": [1, 2, 3, 4]}, {"op": "dynamic_quantize", "block_size": [1, 2]}]
TABLE = pa.table(
    {"x": pa.array([[1, 2, 3, 4], None], pa.list_(pa.float32())), "tag": pa.array(["a", "b"]).dictionary_encode()},
    metadata={"quantwire.arguments": json.dumps({"steps": STEPS})},
)
VALID = {
    "json": (
        "/v1/ops/chain",
        json.dumps({"batch": [{"x": encoded(X)}, {"x": X.tolist()}], "steps": STEPS}).encode(),
        {},
    ),
    "binary": ("/v1/ops/chain", binary_body(X, steps=STEPS), BINARY),
    "gzip": (
        "/v1/ops/chain",
        gzip.compress(binary_body(X, steps=STEPS), mtime=0),
        BINARY | {"Content-Encoding": "gzip"},
    ),
    "arrow stream": ("/v1/ops/chain", arrow_body(TABLE), ARROW),
    "arrow file": ("/v1/ops/chain", arrow_body(TABLE, pa.ipc.new_file, "zstd"), ARROW),
    "v2": ("/v2/models/chain/infer", *inference_body(X, steps=json.dumps(STEPS))),
}


def assert_answered(reply):
    assert reply.status_code == 200 or (400 <= reply.status_code < 500 and reply.json()["error"]), reply.text


@pytest.mark.parametrize("codec", VALID)
def test_mutated_bytes_never_get_a_500(server, codec):
    path, valid, headers = VALID[codec]
    assert server.http.post(path, content=valid, headers=headers).status_code == 200
    edits = st.tuples(st.integers(0, len(valid) - 1), st.integers(0, 2), st.binary(max_size=2))

    @settings(max_examples=300)
    @given(st.lists(edits, min_size=1, max_size=3), st.booleans())
    def check(changes, keep_length):
        body = bytearray(valid)
        for start, length, replacement in changes:
            body[start : start + (len(replacement) if keep_length else length)] = replacement
        assert_answered(server.http.post(path, content=bytes(body), headers=headers))

    check()


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from slots(child)


ODD = [
    None,
    True,
    0,
    -1,
    2**64,
    10**400,
    1.5,
    float("nan"),
    "",
    "x",
    "\ud800",
    "int4",
    [],
    [[]],
    [-1],
    {},
    {"op": []},
    [{}],
]


@pytest.mark.parametrize("codec", ["json", "binary", "v2"])
def test_any_value_in_any_place_never_gets_a_500(server, codec):
    steps = [*STEPS[:1], {"op": "quantize_linear", "scale": [[1], [2]], "zero_point": 1, "axis": 0, "block_size": 4}]
    entry = {"name": "x", "datatype": "FP32", "shape": [2, 4], "data": X.tolist(), "parameters": {}}
    outputs = [{"name": "y", "parameters": {"binary_data": False}}]
    document = {
        "json": {"batch": [{"x": encoded(X)}], "steps": steps, "x_dtype": None},
        "binary": {"x": {"dtype": "float32", "shape": [2, 4], "offset": 0}, "steps": steps},
        "v2": {"id": "a", "inputs": [entry], "outputs": outputs, "parameters": {"steps": steps[:1]}},
    }[codec]
    document = json.loads(json.dumps(document))
    for node, key in list(slots(document)):
        kept = node[key]
        for node[key] in ODD:
            body = framed(document, X.tobytes()) if codec == "binary" else json.dumps(document).encode()
            assert_answered(
                server.http.post(VALID[codec][0], content=body, headers=BINARY if codec == "binary" else {})
            )
        node[key] = kept


def test_what_batch_items_share_stays_one_array():
    placed = {"dtype": "float32", "shape": [2, 4], "offset": 0}
    body = framed({"batch": [{"x": placed}] * 3, "weight": placed}, X.tobytes())
    with pytest.raises(StopIteration) as finished:
        next(binary.decode(Request("layer_norm", np.frombuffer(body, np.uint8), {})))
    assert len({id(tensors["weight"].data) for tensors in finished.value.value.call.each()}) == 1
