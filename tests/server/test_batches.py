"""Batches as callers without the SDK send them."""

import numpy as np
import pytest

from tests.support.bodies import BINARY, batch_body, encoded, framed, unframed
from tests.support.oracle import assert_same_bits
from tests.support.strategies import values


def binary_items(reply):
    document, payload = unframed(reply.content)
    nodes = [node for item in document["batch"] for node in item.values()]
    assert not any(node["offset"] % 64 for node in nodes)
    items = [
        {
            name: np.frombuffer(payload, node["dtype"], int(np.prod(node["shape"])), node["offset"]).reshape(
                node["shape"]
            )
            for name, node in item.items()
        }
        for item in document["batch"]
    ]
    arrays = [array for item in items for array in item.values()]
    assert len(payload) == max(node["offset"] + array.nbytes for node, array in zip(nodes, arrays, strict=True))
    return items


@pytest.mark.parametrize("padding", [1, 64])
@pytest.mark.parametrize(
    "shapes",
    [[(1, 16)] * 3, [(2, 5)] * 3, [(3, 16), (0, 16), (1, 16)], [(1, 5), (2, 3), (4, 5), (7,), (7,)], [(0, 3)] * 2],
)
def test_binary_items_come_back_one_by_one_and_aligned(server, qw, shapes, padding):
    items = [{"x": values("float32", shape, seed)} for seed, shape in enumerate(shapes)]
    reply = server.http.post(
        "/v1/ops/dynamic_quantize", content=batch_body(items, padding, dtype="uint8"), headers=BINARY
    )
    for item, outputs in zip(items, binary_items(reply), strict=True):
        expected = qw.run("dynamic_quantize", dtype="uint8", **item)
        assert list(outputs) == list(expected)
        for name in outputs:
            assert_same_bits(outputs[name], expected[name])


def test_items_may_lie_in_any_order_and_share_bytes(server):
    nodes = [{"x": {"dtype": "float32", "shape": [1, 2], "offset": offset}} for offset in (8, 0, 8, 4)]
    body = framed({"batch": nodes, "scale": 2}, np.float32([1, 2, 3, 4]).tobytes())
    items = binary_items(server.http.post("/v1/ops/scale", content=body, headers=BINARY))
    assert [each["y"].tolist() for each in items] == [[[6, 8]], [[2, 4]], [[6, 8]], [[4, 6]]]


@pytest.mark.parametrize(
    "spoil", [{"shape": [True, 2]}, {"shape": [1.0, 2]}, {"offset": -8}, {"offset": 0.0}, {"dtype": []}, {"more": 1}]
)
def test_a_malformed_item_among_its_like_is_named(server, spoil):
    node = {"dtype": "float32", "shape": [1, 2], "offset": 0}
    body = framed({"batch": [{"x": node}, {"x": node | spoil}, {"x": node}]}, bytes(8))
    reply = server.http.post("/v1/ops/scale", content=body, headers=BINARY)
    assert reply.status_code == 400 and reply.json()["error"].startswith("batch item 1: x: ")


def test_each_json_item_is_answered_in_its_own_form(server):
    batch = [{"x": [[1, 2]]}, {"x": encoded(np.float32([[3, 4], [5, 6]]))}, {"x": [[7, 8]]}]
    first, second, third = server.http.post("/v1/ops/scale", json={"batch": batch, "scale": 2}).json()["batch"]
    assert (first["y"]["values"], third["y"]["values"]) == ([[2, 4]], [[14, 16]])
    assert second["y"] == encoded(np.float32([[6, 8], [10, 12]]))


STACK = {"items": [0, 2], "rows": [1, 2], "by_row": {"x": [[1], [2], [3]]}, "by_item": {"scale": [1, 10]}}


def test_stacks_are_answered_as_stacks(server):
    document = {"stacks": [STACK], "batch": [{"x": [8], "scale": [2]}]}
    reply = server.http.post("/v1/ops/quantize_linear", json=document).json()
    (stack,), (lone,) = reply["stacks"], reply["batch"]
    assert (stack["items"], stack["rows"], stack["by_row"]["y"]["values"]) == ([0, 2], [1, 2], [[1], [0], [0]])
    assert lone["y"]["values"] == [4]


@pytest.mark.parametrize(
    ("spoil", "status", "cause"),
    [
        ({"items": [0, 0]}, 422, "repeat a place"),
        ({"items": [0, 9]}, 422, "beyond the batch's end"),
        ({"items": [0, 1.0]}, 422, "stack 0: items is"),
        ({"items": list(range(5000))}, 413, "at most 4096"),
        ({"rows": [4, -1]}, 422, "stack 0: rows is"),
        ({"rows": [3]}, 422, "one for each of 2 items"),
        ({"rows": [1, 1]}, 422, "expected it once, with 2 first"),
        ({"by_item": {"x": [1, 2]}}, 422, "expected it once"),
        ({"by_row": {}}, 422, "batch item 0: x is missing"),
        ({"by_item": {"scale": [1, 0]}}, 422, "batch item 2: scale holds 0"),
        ({"more": 1}, 422, "expected an object of items"),
    ],
)
def test_a_faulty_stack(server, spoil, status, cause):
    document = {"stacks": [STACK | spoil], "batch": [{"x": [8], "scale": [2]}]}
    reply = server.http.post("/v1/ops/quantize_linear", json=document)
    assert reply.status_code == status and cause in reply.json()["error"]
