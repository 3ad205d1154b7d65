"""Long lists of JSON numbers, which are read in pieces."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantwire import MalformedError
from quantwire_protocol.codecs import json_text, number_lists
from quantwire_protocol.codecs.base import Request
from quantwire_protocol.codecs.json_values import from_values, load
from tests.support import strategies
from tests.support.strategies import values


def outcome(read):
    try:
        tensor = read()
    except MalformedError:
        return None
    return tensor.spec, tensor.data.tobytes()


@settings(max_examples=400)
@given(strategies.shapes(1, most=600), st.sampled_from([None, 1]), st.sampled_from(["float32", "int8"]), st.data())
def test_pieces_read_as_the_whole_does_even_if_it_is_damaged(shape, indent, dtype, data):
    text = json.dumps(values(dtype, shape).tolist(), indent=indent)
    for _ in range(data.draw(st.integers(0, 2))):
        at, cut = data.draw(st.integers(1, len(text) - 1)), data.draw(st.integers(0, 3))
        text = (
            text[:at]
            + data.draw(st.sampled_from(["", ",", "[", "]", "],[", "[]", "7", "null"]))
            + text[at:-1][cut:]
            + "]"
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(number_lists, "PIECE_BYTES", 150)
        found = outcome(lambda: number_lists.from_text(memoryview(text.encode()), dtype, None))
    assert found == outcome(lambda: from_values(load(text.encode()), dtype))


@pytest.mark.parametrize("shape", [(512, 768), (400_000,), (2, 3, 60_000)])
def test_megabytes_of_numbers(server, shape):
    x = values("float32", shape)
    x.flat[-1] = np.inf
    body = json.dumps({"x": x.tolist(), "scale": 2})
    assert np.array_equal(np.float32(server.http.post("/v1/ops/scale", content=body).json()["y"]["values"]), x * 2)
    inputs = [{"name": "x", "datatype": "FP32", "shape": shape, "data": x.ravel().tolist()}]
    reply = server.http.post("/v2/models/scale/infer", content=json.dumps({"inputs": inputs})).json()
    assert np.array_equal(np.float32(reply["outputs"][0]["data"]), x.ravel())


def test_a_batch_of_lists_and_a_step_s_list(server):
    x, weight = values("float32", (400, 1, 768)), values("float32", 768)
    document = {
        "batch": [{"x": row} for row in x.tolist()],
        "steps": [{"scales": weight.tolist(), "op": "per_channel_scale"}],
    }
    reply = server.http.post("/v1/ops/chain", content=json.dumps(document, indent=1)).json()
    assert np.array_equal(np.float32([item["y"]["values"] for item in reply["batch"]]), x * weight)


def test_a_list_within_a_string_stays_text(server):
    steps = json.dumps([{"op": "per_channel_scale", "scales": [2.5] * 2000}])
    inputs = [{"name": "x", "datatype": "FP32", "shape": [2000], "data": [2] * 2000}]
    reply = server.http.post("/v2/models/chain/infer", json={"inputs": inputs, "parameters": {"steps": steps}})
    assert reply.json()["outputs"][0]["data"] == [5] * 2000


@pytest.mark.parametrize(("mebibytes", "status"), [(63.9, 200), (64.1, 413), (70, 413)])
def test_the_limit(server, mebibytes, status):
    body = b'{"x": [%b1]}' % (b"1,".ljust(1024) * int(mebibytes * 1024))
    reply = server.http.post("/v1/ops/scale", content=body)
    assert reply.status_code == status and (status == 200 or "base64 or in a binary" in reply.text)


@pytest.mark.parametrize("entry", [b"0,", b"[0],", b"0.123456789012345,"])
def test_reading_takes_no_more_than_is_charged(entry):
    body = b'{"x": {"dtype": "float64", "values": [%b]}}' % (entry * 300_000)[:-1]
    tracemalloc.start()
    charged = sum(json_text.decode(Request("scale", np.frombuffer(body, np.uint8), {})))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 300_000 * 8 < peak <= charged
