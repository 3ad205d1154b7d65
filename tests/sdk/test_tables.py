import json

import duckdb
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from quantwire import ArgumentError
from tests.support import oracle
from tests.support.bodies import fixed_lists
from tests.support.server import BIAS, WEIGHT
from tests.support.strategies import values

X = values("float32", (5, 6))
NAME, METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"


def real_tables():
    frame = pd.DataFrame({"name": list("abcde"), "embedding": list(X)})
    yield "pandas", frame
    yield (
        "polars list",
        pl.DataFrame(
            {"name": list("abcde"), "embedding": X.tolist()}, {"name": pl.Categorical, "embedding": pl.List(pl.Float32)}
        ),
    )
    yield "polars array", pl.DataFrame({"name": list("abcde"), "embedding": X})
    yield "duckdb", duckdb.from_arrow(pa.table(frame)).select("name, embedding::FLOAT[6] AS embedding")


@pytest.mark.parametrize("table", [pytest.param(table, id=name) for name, table in real_tables()])
def test_tables_of_real_tools(qw, table):
    result = qw.table("rms_norm", table, column="embedding", weight=X[0])
    assert result["name"].to_pylist() == list("abcde")
    assert result["embedding"].to_pylist() == qw.rms_norm(X, X[0]).tolist()


def test_a_pipeline_on_a_table(qw):
    x = values("float32", (3, 384))
    result = qw.table("embed_int8", pa.table({"x": pa.array(list(x))}))
    expected = oracle.run("dynamic_quantize", qw.layer_norm(x, WEIGHT, BIAS))
    np.testing.assert_allclose(result["x_scale"].to_pylist(), expected["scale"], rtol=1e-6)
    assert qw.table("embed_int8", pa.table({"x": pa.array([], pa.list_(pa.float32()))})).schema == result.schema


def test_the_sdk_finds_ragged_rows_across_its_pieces(qw, monkeypatch):
    monkeypatch.setattr("quantwire.tables.PIECE_BYTES", 1)
    assert qw.table("scale", pa.table({"x": [[1.0], None, [2]]}), scale=2)["x"].to_pylist() == [[2], None, [4]]
    with pytest.raises(ArgumentError, match=r"row 2 .* has 2 values"):
        qw.table("scale", pa.table({"x": [[1.0], None, [2, 3]]}))


def test_a_pandas_index_of_consecutive_ids_is_kept(qw):
    frame = pd.DataFrame({0: [[1.0], [2.0]]}, pd.RangeIndex(100, 102, name="id"))
    assert qw.table("scale", frame, column=0, scale=2).to_pydict() == {"0": [[2], [4]], "id": [100, 101]}


class Defined(pa.ExtensionType):
    """As Ray, Lance and datasets define theirs."""

    def __init__(self, storage, metadata=b""):
        self.metadata = metadata
        super().__init__(storage, type(self).__name__)

    def __arrow_ext_serialize__(self):
        return self.metadata

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, metadata):
        return cls(storage, metadata)


@pytest.fixture(params=["defined", "tagged"])
def extended(request):
    """Makes a field and an array of an extension type, as a process sees it that has its class or has not."""

    def make(field_name, storage, name, metadata=b""):
        if request.param == "tagged":
            return pa.field(field_name, storage.type, metadata={NAME: name, METADATA: metadata}), storage
        kind = type(name, (Defined,), {})(storage.type, metadata)
        return pa.field(field_name, kind), pa.ExtensionArray.from_storage(kind, storage)

    return make


def table_of(field, array):
    return pa.table([array], schema=pa.schema([field]))


def described(field):
    if isinstance(field.type, Defined):
        return field.type.extension_name.encode(), field.type.metadata
    return tuple((field.metadata or {}).get(key) for key in (NAME, METADATA))


def test_rays_tensors_keep_their_shape(qw, extended):
    rows = pa.array([[3, 4, 0, 2], None], pa.large_list(pa.float32()))
    table = table_of(*extended("x", rows, "ray.data.arrow_tensor_v2", b"[2, 2]"))
    result = qw.table("l2_normalize", table, out_dtype="float64")
    assert np.allclose(result["x"][0].as_py(), [0.6, 0.8, 0, 1]) and result["x"].null_count == 1
    assert described(result.field("x")) == (b"ray.data.arrow_tensor_v2", b"[2, 2]")
    packed = qw.table("dynamic_quantize", table, dtype="int4")
    assert [json.loads(described(field)[1]) for field in packed.schema] == [[2, 1], [2, 1]]
    assert np.allclose(qw.table("dequantize_linear", packed, scale="x_scale")["x"][0].as_py(), [3, 4, 0, 2], atol=0.3)


def test_an_unknown_extension_is_dropped_unless_it_may_hide_a_shape(qw, extended):
    nested = pa.array([[[3.0, 4], [0, 2]]])
    result = qw.table("l2_normalize", table_of(*extended("x", nested, "datasets.Array2D", b'[[2, 2], "float64"]')))
    assert result["x"].to_pylist() == [[[0.6, 0.8], [0, 1]]] and described(result.field("x")) == (None, None)
    with pytest.raises(ArgumentError, match=r"extension type 'mine\.image'"):
        qw.table("l2_normalize", table_of(*extended("x", nested.values, "mine.image", b"2x1")))


def test_lances_bfloat16(qw, extended):
    x = X.astype(ml_dtypes.bfloat16)
    leaf, elements = extended("item", pa.array(x.view(np.uint16).ravel()).view(pa.binary(2)), "lance.bfloat16")
    table = pa.table({"x": pa.Array.from_buffers(pa.list_(leaf, 6), 5, [None], children=[elements])})
    doubled = qw.table("scale", table, scale=2)
    assert doubled.schema.equals(table.schema, check_metadata=True)
    widened = qw.table("scale", doubled, x_dtype="bfloat16", out_dtype="float32")
    assert widened["x"].to_pylist() == (x.astype(np.float32) * 2).tolist()
    assert described(widened.field("x").type.value_field) == (None, None)


def test_field_ids_stay_with_their_fields_alone(qw):
    kind = pa.list_(pa.field("element", pa.float32(), metadata={"PARQUET:field_id": "2"}))
    table = table_of(pa.field("x", kind, metadata={"PARQUET:field_id": "1"}), pa.array(X.tolist(), kind))
    fields = [each for field in qw.table("dynamic_quantize", table).schema for each in (field, field.type.value_field)]
    assert [(each.metadata or {}).get(b"PARQUET:field_id") for each in fields] == [b"1", b"2", None, None]


def test_other_tools_notes_are_true_or_gone(qw):
    features = {"x": {"feature": {"dtype": "float32"}}, "id": {"dtype": "int64"}}
    notes = {"huggingface": json.dumps({"info": {"features": features}}), "parquet.avro.schema": "{}", "mine": "kept"}
    result = qw.table("dynamic_quantize", pa.table({"x": fixed_lists(X), "id": range(5)}, metadata=notes))
    assert result.schema.metadata.keys() == {b"huggingface", b"mine"}
    assert json.loads(result.schema.metadata[b"huggingface"]) == {"info": {"features": {"id": {"dtype": "int64"}}}}


@pytest.mark.parametrize("dtype", ["uint4", "int4"])
def test_packed_codes_that_lost_their_tag_are_refused(qw, dtype):
    frame = pl.from_arrow(qw.table("dynamic_quantize", pa.table({"x": fixed_lists(X)}), dtype=dtype, symmetric=False))
    with pytest.raises(ArgumentError, match='x_dtype="uint4" or "int4"'):
        qw.table("dequantize_linear", frame, scale="x_scale", zero_point="x_zero_point")


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint4", 8), ("float8_e4m3fn", 0), ("uint8", 8)])
def test_so_are_they_with_a_zero_point_that_is_a_number(qw, dtype, zero_point):
    given = {"scale": 1, "zero_point": zero_point}
    frame = qw.table("quantize_linear", pa.table({"x": [[1.0, -2, 3, -7]]}), dtype=dtype, **given).to_pandas()
    with pytest.raises(ArgumentError, match="say which with x_dtype"):
        qw.table("dequantize_linear", frame, **given)
    assert qw.table("dequantize_linear", frame, x_dtype=dtype, **given)["x"].to_pylist() == [[1, -2, 3, -7]]
