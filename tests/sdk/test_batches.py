"""Batches, and what is too large for one call."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from quantwire import ArgumentError, Client, TooLargeError
from tests.support.bodies import fixed_lists
from tests.support.oracle import assert_same_bits
from tests.support.server import running_server
from tests.support.strategies import values


def assert_as_alone(batching, alone, op, items, **arguments):
    for item, outputs in zip(items, batching.batch(op, items, **arguments), strict=True):
        expected = alone.run(op, **item, **arguments)
        assert list(outputs) == list(expected)
        for name, array in outputs.items():
            assert type(array) is type(expected[name]) and array.shape == expected[name].shape
            if isinstance(array, torch.Tensor):
                assert array.dtype == expected[name].dtype and torch.equal(array.float(), expected[name].float())
            else:
                assert_same_bits(array, expected[name])
                assert array.flags.writeable


def rows_of(width, counts, dtype="float32"):
    return [values(dtype, (rows, width), seed) for seed, rows in enumerate(counts)]


ARRAYS = {
    "one row": rows_of(384, [1] * 5),
    "ragged": rows_of(7, [2, 0, 1, 5]),
    "sent from where they lie": rows_of(384, [3, 9, 4], "bfloat16"),
    "vectors": [values("float16", 9, seed) for seed in range(4)],
    "interleaved kinds": [*rows_of(8, [1, 2]), *rows_of(9, [1]), *rows_of(8, [3], "float16"), *rows_of(8, [4])] * 2,
    "strided": [each.T for each in rows_of(900, [4, 4])] + [each[:, ::2] for each in rows_of(8, [900, 3])],
    "big-endian": [each.astype(">f4") for each in rows_of(900, [2, 3])],
    "one over a MiB": rows_of(1024, [1, 300, 2]),
    "lists among arrays": [[[1, 2]], *rows_of(2, [1, 2]), [[3, 5]]],
    "torch": [torch.from_numpy(each) for each in rows_of(6, [1, 3, 2])],
    "large torch bfloat16": [torch.from_numpy(each).bfloat16() for each in rows_of(2000, [1, 3, 2])],
    "torch among arrays": [torch.ones(1, 2), *rows_of(2, [1, 2])],
}


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("layer_norm", {"return_stats": True}),
        ("dynamic_quantize", {"dtype": "uint4"}),
        ("dynamic_quantize", {"per_tensor": True}),
    ],
)
def test_a_batch_is_its_calls(qw, kind, op, arguments):
    assert_as_alone(qw, qw, op, [{"x": x} for x in ARRAYS[kind]], **arguments)


@pytest.mark.parametrize("encoding", ["binary", "base64"])
def test_quantized_items_decode_with_their_own_scales(server, encoding):
    with Client(server.url, encoding=encoding) as qw:
        codes = qw.batch("dynamic_quantize", [{"x": x} for x in ARRAYS["ragged"]], dtype="uint4")
        assert_as_alone(qw, qw, "dequantize_linear", [{"x": each.pop("y"), **each} for each in codes])


def test_a_pipeline_takes_a_batch_and_names_an_item_that_it_does_not_take(qw):
    items = [{"x": x} for x in rows_of(384, [1, 3, 2])]
    assert_as_alone(qw, qw, "embed_int8", items)
    with pytest.raises(ArgumentError, match=r"^batch item 3: x is float32 \[384\]"):
        qw.batch("embed_int8", [*items, *[{"x": values("float32", 384)}] * 2])


def test_more_items_than_a_call_takes(qw):
    items = [{"x": np.float32([[index]])} for index in range(9000)]
    assert [each["y"].item() for each in qw.batch("scale", items, scale=2)] == list(range(0, 18_000, 2))
    items[8500] = {"x": np.float32([[np.nan]])}
    with pytest.raises(ArgumentError, match=r"^batch item 8500: x holds NaN"):
        qw.batch("quantize_linear", items, scale=1)


@pytest.fixture(scope="module")
def narrow():
    with running_server("--max-body-bytes", 6000) as server, Client(server.url, retries=0) as client:
        yield client


def test_a_batch_over_the_limit_is_split_between_and_within_its_items(narrow):
    items = [{"x": x} for x in rows_of(101, [1, 2, 70, 3, *[1] * 40])]
    assert_as_alone(narrow, Client.local("cpu"), "dynamic_quantize", items, dtype="uint4")
    with pytest.raises(TooLargeError, match=r"^batch item 2: .*--max-body-bytes"):
        narrow.batch("dynamic_quantize", items, per_tensor=True)
    items[30] = {"x": items[30]["x"] * np.nan}
    with pytest.raises(ArgumentError, match=r"^batch item 30: x holds NaN"):
        narrow.batch("quantize_linear", items, scale=1)


def test_one_large_item_does_not_have_the_rest_sent_one_by_one(narrow, monkeypatch):
    items, calls = [{"x": x} for x in rows_of(1, [5000, *[1] * 200])], []
    send = narrow.transport.send
    monkeypatch.setattr(narrow.transport, "send", lambda call, into=None: calls.append(call) or send(call, into))
    assert len(narrow.batch("scale", items)) == 201 and len(calls) < 40


def test_arrays_and_tables_go_down_to_one_row(narrow):
    x, here = values("float32", (5, 1001)), Client.local("cpu")
    for found, expected in zip(narrow.dynamic_quantize(x, "uint4"), here.dynamic_quantize(x, "uint4"), strict=True):
        assert_same_bits(found, expected)
    table = pa.table({"x": fixed_lists(x)})
    assert narrow.table("layer_norm", table) == here.table("layer_norm", table)
    codes, scale = values("int4", (5, 7001)), values("float32", (5, 1))
    assert_same_bits(narrow.dequantize_linear(codes, scale), here.dequantize_linear(codes, scale))
