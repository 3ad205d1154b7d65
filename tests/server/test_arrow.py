import io
import json

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from tests.support.bodies import ARROW, arrow_body, encoded, fixed_lists
from tests.support.strategies import values

X = values("float32", (5, 6))
F32 = pa.float32()
FORMS = {
    "fixed": pa.list_(F32, 6),
    "list": pa.list_(F32),
    "large": pa.large_list(F32),
    "view": pa.list_view(F32),
    "large view": pa.large_list_view(F32),
    "tensor": pa.fixed_shape_tensor(F32, [6]),
}


def column(rows, kind):
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.ExtensionArray.from_storage(kind, pa.array(rows, kind.storage_type))
    return pa.array(rows, kind)


def post(server, table, op="scale", **query):
    body = table if isinstance(table, bytes) else arrow_body(table)
    return server.http.post(f"/v1/ops/{op}", params=query, content=body, headers=ARROW)


def call(server, table, op="scale", **query):
    reply = post(server, table, op, **query)
    assert reply.status_code == 200, reply.text
    result = (pa.ipc.open_file if reply.headers["content-type"].endswith("file") else pa.ipc.open_stream)(
        reply.content
    ).read_all()
    result.validate(full=True)
    return result


def refusal(server, table, op="scale", status=422, **query):
    reply = post(server, table, op, **query)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_every_form_gives_the_same_rows(server, qw, form, new, compression):
    rows = X.tolist()
    whole = pa.record_batch(
        {"id": pa.array("_abcdef", pa.string_view()), "x": column([[9] * 6, *rows[:3], None, *rows[3:]], FORMS[form])}
    )
    table = pa.Table.from_batches([whole.slice(1, 2), whole.slice(3, 0), whole.slice(3)])
    reply = post(server, arrow_body(table, new, compression), "layer_norm", return_stats="true")
    assert reply.content.startswith(b"ARROW1") == (new is pa.ipc.new_file)
    result = call(server, arrow_body(table, new, compression), "layer_norm", return_stats="true")
    assert result.column_names == ["id", "x", "x_mean", "x_variance"]
    assert result["x"].type == FORMS[form] and result["id"].equals(table["id"])
    for name, expected in zip(result.column_names[1:], qw.layer_norm(X, return_stats=True), strict=True):
        assert result[name].to_pylist() == [*expected[:3].tolist(), None, *expected[3:].tolist()]


def test_large_batches_are_run_where_they_lie(server):
    x = values("float32", (300, 1024))
    batches = [pa.record_batch({"x": fixed_lists(x[start : start + 100])}) for start in (0, 100, 200)]
    result = call(server, pa.Table.from_batches(batches), scale=2)
    assert result["x"].num_chunks == 3
    assert result["x"].combine_chunks().equals(fixed_lists(x * 2))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [[], [None, None]])
def test_tables_without_values(server, form, rows):
    result = call(
        server, pa.table({"x": column(rows, FORMS[form])}), "layer_norm", weight="[1,2,3,4,5,6]", return_stats=True
    )
    assert result.to_pydict() == dict.fromkeys(["x", "x_mean", "x_variance"], rows)


def test_a_null_row_may_hide_anything(server):
    hidden = pa.FixedSizeListArray.from_arrays(
        pa.array([1, 2, np.nan, None, 5, 6], F32), 2, mask=pa.array([False, True, False])
    )
    assert call(server, pa.table({"x": hidden}), "quantize_linear", scale=1)["x"].to_pylist() == [[1, 2], None, [5, 6]]


def test_plain_numbers_and_nested_lists(server):
    assert call(server, pa.table({"only": [1, None, 3]}), scale=2)["only"].to_pylist() == [2, None, 6]
    nested = pa.table({"x": [[[3.0, 4], [0, 2]], None, [[1, 0], [8, 6]]]})
    assert call(server, nested, "l2_normalize")["x"].to_pylist() == [[[0.6, 0.8], [0, 1]], None, [[1, 0], [0.8, 0.6]]]


def test_a_permuted_tensor_is_worked_on_in_its_logical_order(server):
    physical = values("float32", (4, 2, 3, 5))
    kind = pa.fixed_shape_tensor(F32, [2, 3, 5], dim_names=["a", "b", "c"], permutation=[2, 0, 1])
    table = pa.table({"x": pa.ExtensionArray.from_storage(kind, fixed_lists(physical.reshape(4, -1)))})
    result = call(server, table, "per_channel_scale", scales="[1,2,4]")
    assert result["x"].type == kind
    assert result["x"].chunk(0).storage.equals(fixed_lists((physical * np.float32([[1], [2], [4]])).reshape(4, -1)))


def test_columns_apply_row_by_row(server):
    # Square, so that a column taken for a per-channel vector would fit too.
    table = pa.table({"x": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8())), "s": pa.array([10, None, 100], F32)})
    assert call(server, table, "dequantize_linear", scale="s", axis=1)["x"].to_pylist() == [[10, 20], None, [300, 400]]
    table = pa.table({"x": [[1.0, 2], [3, 4]], "s": [2.0, 3], "w": [[1.0, 2], [3, 4]]})
    assert call(server, table, "per_channel_scale", scales="s")["x"].to_pylist() == [[2, 4], [9, 12]]
    assert call(server, table, "layer_norm", weight="w", bias="s", epsilon=0)["x"].to_pylist() == [[1, 4], [0, 7]]


@pytest.mark.parametrize("dtype", ["int8", "uint4", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize("blocks", [{}, {"block_size": 4}])
def test_narrow_dtypes_go_there_and_back(server, qw, dtype, blocks):
    quantized = call(server, pa.table({"x": fixed_lists(X)}), "dynamic_quantize", dtype=dtype, **blocks)
    assert (quantized.field("x").metadata or {}).get(b"quantwire.dtype", b"int8") == dtype.encode()
    outputs = qw.run("dynamic_quantize", X, dtype=dtype, **blocks)
    expected = qw.dequantize_linear(outputs.pop("y"), **outputs, **blocks).tolist()
    names = {name: f"x_{name}" for name in outputs}
    restored = call(server, quantized, "dequantize_linear", **names, **blocks)
    assert restored["x"].to_pylist() == expected and not restored.field("x").metadata
    untagged = pl.from_arrow(quantized)
    assert qw.table("dequantize_linear", untagged, x_dtype=dtype, **names, **blocks)["x"].to_pylist() == expected


def test_arguments_in_metadata_do_not_come_back(server):
    arguments = json.dumps({"scales": encoded(np.float16([1, 2]))})
    table = pa.table({"x": [[1.0, 1]]}, metadata={"quantwire.arguments": arguments, "pandas": "{}", "mine": "kept"})
    result = call(server, table, "per_channel_scale")
    assert (result["x"].to_pylist(), result.schema.metadata) == ([[1, 2]], {b"mine": b"kept"})


@pytest.mark.parametrize(
    ("columns", "op", "query", "message"),
    [
        ({"x": [[1.0], [2, 3, 4]]}, "scale", {}, "row 1 of column 'x' has 3 values; expected 1"),
        ({"x": [None, [1.0, 2], [3, None]]}, "scale", {}, "row 2 of column 'x' holds a null"),
        (
            {"x": [[1.0], [2.0]], "s": [1.0, None]},
            "quantize_linear",
            {"scale": "s"},
            "row 1 of column 's' holds a null",
        ),
        ({"a": [1.0], "b": [2.0]}, "scale", {}, "no column 'x'; name one of ['a', 'b']"),
        ({"x": ["text"]}, "scale", {}, "expected numbers, lists"),
        ({"x": [[1.0]], "x_scale": [1]}, "dynamic_quantize", {}, "'x_scale', which is taken"),
        ({"x": [[1.0, 2, 3]]}, "dynamic_quantize", {"dtype": "int4"}, "even last axis"),
        ({"x": [[1.0]]}, "dynamic_quantize", {"per_tensor": "true"}, "mix the table's rows"),
        ({"x": [[1.0]]}, "dynamic_quantize", {"block_size": "[2,2]"}, "mix the table's rows"),
        ({"x": [[1.0]]}, "layer_norm", {"begin_norm_axis": 0}, "mix the table's rows"),
        ({"x": [[1.0]]}, "per_channel_scale", {"axis": 0, "scales": "[2]"}, "mix the table's rows"),
        ({"x": [[1.0], [2.0]]}, "quantize_linear", {"scale": "[[1],[2]]"}, "mix the table's rows"),
        ({"x": [1.0]}, "l2_normalize", {}, "mix the table's rows"),
    ],
)
def test_refusals(server, columns, op, query, message):
    assert message in refusal(server, pa.table(columns), op, **query)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_cut_off_and_corrupt_bodies(server, new):
    body = arrow_body(pa.table({"x": pa.array([[1.0, 2], [3, 4]])}), new)
    for size in range(0, len(body), 4):
        assert "cut off" in refusal(server, body[:size], status=400)
    offsets = np.int32([0, 2, 4]).tobytes()
    assert "corrupt" in refusal(server, body.replace(offsets, np.int32([0, 99, 4]).tobytes()), status=400)


def test_two_streams_in_one_body_lose_no_rows_silently(server):
    assert "expected one stream" in refusal(server, arrow_body(pa.table({"x": [1.0]})) * 2, status=400)


@pytest.mark.parametrize("write", [pl.DataFrame.write_ipc, pl.DataFrame.write_ipc_stream])
@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_bytes_as_polars_writes_them(server, write, compression):
    frame = pl.DataFrame({"x": [[1.0, 2], None], "text": ["a long string, outside its view", None]})
    frame = frame.with_columns(kind=pl.col("text").cast(pl.Categorical), both=pl.struct("text", "x"))
    write(frame, body := io.BytesIO(), compression=compression)
    assert pl.from_arrow(call(server, body.getvalue(), scale=2)).equals(frame.with_columns(pl.col("x") * 2))
