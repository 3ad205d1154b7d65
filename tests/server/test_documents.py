"""The JSON and binary encodings, and the routes around them."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from quantwire_protocol.ops import OPS
from tests.support.bodies import BINARY, binary_body, encoded, framed, unframed

X = np.arange(6, dtype=np.float32).reshape(2, 3)
GOOD = encoded(X)


def post(server, body, op="scale", **options):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return server.http.post(f"/v1/ops/{op}", content=content, **options)


def test_outputs_come_back_in_the_form_of_x(server):
    assert post(server, {"x": GOOD, "scale": 2}).json() == {"y": encoded(X * 2)}
    reply = post(server, {"x": {"dtype": "int8", "values": [[-128, 0, 127]]}, "scale": 128}, "dequantize")
    assert reply.json() == {"y": {"dtype": "float32", "shape": [1, 3], "values": [[-1, 0, 127 / 128]]}}


def test_non_finite_values_are_strings(server):
    reply = post(server, {"x": ["NaN", "Infinity", "-Infinity", float("nan"), 1]})
    assert reply.json()["y"]["values"] == ["NaN", "Infinity", "-Infinity", "NaN", 1]


def test_batch_items_differ_in_shape_dtype_and_form(server):
    items = [{"x": [1, 2]}, {"x": {"dtype": "int64", "values": [[2**53 + 1], [4]]}}, {"x": GOOD}]
    first, second, third = post(server, {"batch": items, "scale": 2}).json()["batch"]
    assert (first["y"]["values"], second["y"]["values"]) == ([2, 4], [[2**54 + 2], [8]])
    assert third == {"y": encoded(X * 2)}
    assert post(server, {"batch": []}).json() == {"batch": []}


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("/", "\\/").replace("+", "\\u002B").replace("=", "\\u003d").encode(),
        lambda text: text.replace("////", "//\\n//").encode(),
    ],
    ids=["byte-order mark", "CRLF", "UTF-16", "escaped base64", "wrapped base64"],
)
def test_json_as_people_save_it(server, saved):
    x = np.frombuffer(b"\xff\xff\xff\xfb\xef\xbe\x01", np.uint8)
    assert post(server, saved(json.dumps({"x": encoded(x)}, indent=2))).json() == {"y": encoded(x)}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl(server, tmp_path):
    def curl(*arguments):
        return subprocess.run(
            ["curl", "-sS", f"{server.url}/v1/ops/scale", *arguments], capture_output=True, check=True
        ).stdout

    assert json.loads(curl("-d", '{"x": [1, 2], "scale": 3}'))["y"]["values"] == [3, 6]
    x = np.arange(1 << 19, dtype=np.float32)  # Large enough for "Expect: 100-continue".
    (tmp_path / "body").write_bytes(binary_body(x, bias=1))
    reply = curl("-H", "Content-Type: application/x-quantwire", "--data-binary", f"@{tmp_path / 'body'}")
    assert unframed(reply)[1] == (x + 1).tobytes()


def test_binary_takes_any_alignment_and_pads_with_zeros(server):
    document = {"x": {"dtype": "float32", "shape": [2, 3], "offset": 3}, "return_stats": True}
    reply = post(server, framed(document, b"abc" + X.tobytes()), "layer_norm", headers=BINARY)
    outputs, payload = unframed(reply.content)
    assert (len(reply.content) - len(payload)) % 64 == 0
    assert [each["offset"] for each in outputs.values()] == [0, 64, 128]
    assert payload[24:64] == bytes(40) and payload[64:72] == np.float32([1, 4]).tobytes()


def placed(**changes):
    return {"x": {"dtype": "float32", "shape": [2, 3], "offset": 0} | changes}


BAD = [
    ({"x": GOOD | {"shape": [2, 4]}}, 400, "found 24 bytes; float32 [2, 4] takes 32"),
    ({"x": GOOD | {"shape": [-2, -3]}}, 400, "none negative"),
    ({"x": GOOD | {"shape": [2**62, 4, 0]}}, 400, "overflows"),
    ({"x": GOOD | {"shape": [1] * 9}}, 400, "rank 9"),
    ({"x": GOOD | {"dtype": "float"}}, 400, "unknown dtype 'float'"),
    ({"x": GOOD | {"data": "@@@@"}}, 400, "base64"),
    ({"x": GOOD | {"data": [1, 2]}}, 400, "numbers go in values"),
    ({"x": GOOD | {"values": [1]}}, 400, "expected a tensor"),
    ({"x": [[1], [2, 3]]}, 400, "ragged"),
    ({"x": [1, None]}, 400, "expected a number"),
    ({"x": [True]}, 400, "expected a number"),
    ({"x": {"dtype": "int8", "values": [128]}}, 400, "from -128 to 127"),
    ({"x": {"dtype": "int8", "values": [1.5]}}, 400, "takes integers"),
    ({"x": {"dtype": "float16", "values": [1e5]}}, 400, "cannot represent"),
    (b"", 400, "invalid JSON"),
    (b"[" * 100_000, 400, "invalid JSON"),
    (b"[1]", 400, "expected an object"),
    (b'{"x": [1], "scale": 1, "scale": 2}', 400, 'duplicate key "scale"'),
    ({"scale": 2}, 422, "x is missing"),
    ({"x": [1], "\ud800": 1}, 400, "invalid JSON"),
    ({"batch": [{"x": [1]}, {"x": GOOD | {"data": ""}}]}, 400, "batch item 1"),
    ({"batch": [{"x": [1]}, {"x": {"dtype": "int8", "values": [1]}}], "scale": 0.5}, 422, "batch item 1"),
    ({"batch": [{"x": [1], "scale": 2}]}, 422, "beside the batch"),
    ({"batch": [{"x": [1]}], "x": [1]}, 422, "expected it once"),
    ({"batch": [{"x": [1]}] * 4097}, 413, "at most 4096"),
    ({"x": [1], "steps": [0.5] * 1_000_000}, 413, "base64 or in a binary"),
]
BAD_BINARY = [
    (b"abc", 400, "uint64 length"),
    (framed(placed(), X.tobytes()[:-1]), 400, "found 23 bytes"),
    (framed(placed(), X.tobytes() + b"abcd"), 400, "found 28 bytes"),
    (framed(placed(offset=-1), X.tobytes()), 400, "offset is -1"),
    (framed(placed(offset=2**64), X.tobytes()), 400, "found 24 bytes"),
    (framed(placed(shape=[2**40, 0]) | {"return_stats": True}), 413, "--max-inflight-bytes"),
]


@pytest.mark.parametrize(
    ("headers", "body", "status", "message"),
    [({}, *each) for each in BAD] + [(BINARY, *each) for each in BAD_BINARY],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_cause_and_the_next_call_works(server, headers, body, status, message):
    reply = post(server, body, "layer_norm" if headers else "scale", headers=headers)
    assert (reply.status_code, set(reply.json())) == (status, {"error", "code"})
    assert message in reply.json()["error"]
    assert post(server, {"x": GOOD}).json() == {"y": GOOD}


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "message"),
    [
        ("POST", "/v1/ops/scael", {}, 404, "expected one of scale"),
        ("POST", "/v1/ops/scale", {"Content-Type": "text/csv"}, 415, "application/x-quantwire"),
        ("POST", "/v1/ops/scale", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        ("POST", "/v1/ops/scale?scale=2", {}, 422, "in the body"),
        ("GET", "/v1/ops/scale", {}, 405, "expected POST"),
        ("GET", "/nowhere", {}, 404, "no route"),
    ],
)
def test_wrong_requests(server, method, path, headers, status, message):
    reply = server.http.request(method, path, headers=headers, content=b'{"x": [1]}')
    assert reply.status_code == status and message in reply.json()["error"]


@pytest.mark.parametrize("op", OPS)
def test_each_op_has_a_schema_and_an_example_that_works(server, op):
    document = server.http.get("/openapi.json").json()
    content = document["paths"][f"/v1/ops/{op}"]["post"]["requestBody"]["content"]["application/json"]
    schema = document["components"]["schemas"][content["schema"]["$ref"].rpartition("/")[2]]
    assert schema["properties"].keys() == {"x", "batch", "stacks", *OPS[op].model_fields}
    assert "values" in post(server, content["example"], op).json()[next(iter(OPS[op].outputs))]


def test_the_server_describes_itself(server):
    assert server.http.get("/readyz").json()["fallback"] is None
    assert "swagger" in server.http.get("/docs").text
    offered = server.http.get("/v1/ops").json()
    assert [op["name"] for op in offered["ops"]] == list(OPS)
    assert offered["pipelines"][0]["outputs"]["scale"] == {"dtype": "float32", "shape": [-1, 1]}
