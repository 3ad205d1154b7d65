"""The `quantwire` command, as a process."""

import json
import os
import pty
from datetime import datetime

import duckdb
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantwire_protocol.ops import OPS
from tests.support import oracle
from tests.support.bodies import arrow_body, fixed_lists
from tests.support.server import free_port, running_server, write_pipelines
from tests.support.strategies import values

X = values("float32", (300, 384))


def test_ops_lists_ops_and_pipelines(command):
    listing = command("ops")
    assert all(name in listing for name in (*OPS, "embed_int8", "epsilon=1e-05", "float32 [-1, 384]"))


def test_parquet_in_place_keeps_columns_metadata_and_index(command, qw, tmp_path):
    frame = pd.DataFrame(
        {"emb": [*X, None], "kind": pd.Categorical(["a", "b"] * 150 + ["a"])}, pd.Index(range(0, 903, 3), name="id")
    )
    table = pa.table(frame)
    pq.write_table(
        table.replace_schema_metadata(table.schema.metadata | {b"mine": b"kept"}),
        tmp_path / "a.parquet",
        100,
        compression="zstd",
    )
    (tmp_path / "a.parquet").chmod(0o600)
    assert "301 rows" in command("apply embed_int8 a.parquet -o a.parquet --column emb")
    result, expected = pd.read_parquet(tmp_path / "a.parquet"), qw.run("embed_int8", X)
    assert result["kind"].equals(frame["kind"]) and result["emb"].iloc[-1] is None
    assert np.array_equal(np.stack(result["emb"][:-1]), expected["y"])
    assert np.array_equal(np.stack(result["emb_scale"][:-1]), expected["scale"])
    metadata = pq.read_metadata(tmp_path / "a.parquet")
    assert (metadata.metadata[b"mine"], metadata.row_group(0).column(0).compression) == (b"kept", "ZSTD")
    assert (tmp_path / "a.parquet").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("new", "read"), [(pa.ipc.new_file, pa.ipc.open_file), (pa.ipc.new_stream, pa.ipc.open_stream)]
)
@pytest.mark.parametrize("rows", [300, 0])
def test_arrow_with_a_column_and_a_file_as_arguments(command, qw, tmp_path, new, read, rows):
    table = pa.table({"x": fixed_lists(X), "shift": X[:, 0]}).slice(0, rows)
    (tmp_path / "in.arrow").write_bytes(arrow_body(table, new, "lz4"))
    np.save(tmp_path / "w.npy", X[1])
    command("apply layer_norm in.arrow -o out.arrow --set weight=@w.npy --set bias=shift --set epsilon=1e-3")
    expected = (qw.layer_norm(X, X[1], epsilon=1e-3) + X[:, :1])[:rows]
    assert read(tmp_path / "out.arrow").read_all()["x"].to_pylist() == expected.tolist()


@pytest.mark.parametrize("how", [{}, {"block_size": [7, 128]}, {"per_tensor": True}], ids=str)
def test_npy_is_cut_only_where_the_result_cannot_change(command, qw, tmp_path, how):
    np.save(tmp_path / "in.npy", np.asfortranarray(X).astype(">f4"))
    command(
        "apply dynamic_quantize in.npy -o out.npy", *(f"--set={name}={json.dumps(each)}" for name, each in how.items())
    )
    for name, expected in zip(("out.npy", "out_scale.npy"), qw.dynamic_quantize(X, **how), strict=True):
        oracle.assert_same_bits(np.load(tmp_path / name), expected)


TIED_ROWS = """\
whole: {input: {dtype: float32, shape: [-1, 384]}, steps: [{op: dynamic_quantize, per_tensor: true}]}
bands: {input: {dtype: float32, shape: [-1, 384]}, steps: [{op: dynamic_quantize, block_size: [7, 128]}]}
"""


def test_a_pipeline_that_ties_rows_is_not_cut_through_them(command, qw, tmp_path, tmp_path_factory):
    np.save(tmp_path / "in.npy", X)
    with running_server("--pipelines", write_pipelines(tmp_path_factory.mktemp("tied"), TIED_ROWS)) as server:
        for name, how in (("whole", {"per_tensor": True}), ("bands", {"block_size": [7, 128]})):
            command(f"apply {name} in.npy -o {name}.npy --url {server.url}")
            oracle.assert_same_bits(np.load(tmp_path / f"{name}.npy"), qw.dynamic_quantize(X, **how)[0])


def test_pieces_that_the_server_refuses_are_halved_in_order_and_on_whole_bytes(command, qw, tmp_path):
    x = X.ravel()[:15_000]
    np.save(tmp_path / "in.npy", x)
    with running_server("--max-body-bytes", 4000) as server:
        command(f"apply quantize_linear in.npy -o out.npy --set scale=0.3 --set dtype=int4 --url {server.url}")
    codes = qw.quantize_linear(x, 0.3, dtype="int4").view(np.uint8) & 15
    assert np.array_equal(np.load(tmp_path / "out.npy"), codes[::2] | codes[1::2] << 4)


def test_npy_with_steps_whose_tensors_follow_the_rows(command, tmp_path):
    np.save(tmp_path / "in.npy", X.astype(ml_dtypes.bfloat16))
    save_file({"rows": torch.arange(300.0), "other": torch.ones(1)}, tmp_path / "s.safetensors")
    steps = [{"op": "per_channel_scale", "axis": 0, "scales": "@s.safetensors:rows"}]
    (tmp_path / "steps.json").write_text(json.dumps(steps), "utf-8-sig")
    assert "stored as uint16" in command("apply chain in.npy -o out.npy --set x_dtype=bfloat16 --set steps=@steps.json")
    expected = oracle.run("per_channel_scale", X.astype(ml_dtypes.bfloat16), scales=np.arange(300.0), axis=0)["y"]
    oracle.assert_same_bits(np.load(tmp_path / "out.npy").view(ml_dtypes.bfloat16), expected)


@pytest.mark.parametrize("scale", ["{name}_scale_inv", "*.weight_scale_inv"])
def test_an_fp8_checkpoint_becomes_bfloat16(command, tmp_path, scale):
    weight, scales = torch.from_numpy(values("float32", (576, 256))).to(torch.float8_e4m3fn), torch.rand(5, 2)
    others = {
        "a.weight_scale_inv": scales,
        "norm.weight": torch.ones(3, dtype=torch.bfloat16),
        "mask": torch.ones(3, dtype=torch.bool),
    }
    save_file({"a.weight": weight, **others}, tmp_path / "in.safetensors", {"format": "pt"})
    command(
        f"apply dequantize_linear in.safetensors -o out.safetensors --column *.weight --set scale={scale} "
        "--set block_size=[128,128] --set out_dtype=bfloat16"
    )
    result = load_file(tmp_path / "out.safetensors")
    spread = scales.repeat_interleave(128, 0)[:576].repeat_interleave(128, 1)
    assert torch.equal(result.pop("a.weight"), (weight.float() * spread).bfloat16())
    assert result.keys() == others.keys() and all(torch.equal(result[name], others[name]) for name in others)
    assert safe_open(tmp_path / "out.safetensors", "pt").metadata() == {"format": "pt"}


def test_safetensors_gains_further_outputs(command, qw, tmp_path):
    save_file({"w": torch.from_numpy(X)}, tmp_path / "in.safetensors")
    command("apply dynamic_quantize in.safetensors -o q.safetensors --set dtype=uint4 --set block_size=32")
    command(
        "apply dequantize_linear q.safetensors -o out.safetensors --column w --set x_dtype=uint4 "
        "--set block_size=32 --set scale=w_scale --set zero_point=w_zero_point"
    )
    expected = qw.dequantize_linear(*qw.dynamic_quantize(X, "uint4", block_size=32), block_size=32)
    oracle.assert_same_bits(load_file(tmp_path / "out.safetensors")["w"].numpy(), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("apply scale in.parquet -o in.parquet --url http://127.0.0.1:{port}", "start one with quantwire-server"),
        ("apply scale in.parquet -o out.parquet --column nope", "no column 'nope'; name one of ['x', 'ragged']"),
        ("apply scale in.parquet -o in.parquet --column ragged", "row 299 of column 'ragged' has 1 values"),
        ("apply quantize_linear in.parquet -o in.parquet --set scale=1", "x holds NaN"),
        ("apply scale in.csv -o out.csv", "ends in .parquet"),
        ("apply scale gone.npy -o out.npy", "No such file"),
        ("apply scale in.parquet -o out.npy", "of IN's kind"),
        ("apply scale in.parquet -o gone/out.parquet", "cannot write"),
        ("apply scale in.parquet -o out.parquet --set scale", "NAME=VALUE"),
        ("apply scale in.parquet -o out.parquet --set column=ragged", "give it as --column"),
        ("apply scale interval.parquet -o interval.parquet", "column 'wait' back with its type, Interval"),
        ("apply scale cut.arrows -o out.arrows", "cut off"),
        ("apply scale nameless.npy -o out.npy", "say which with x_dtype"),
        ("apply scael in.parquet -o out.parquet", "expected one of scale"),
        ("apply scale cut.parquet -o out.parquet", "whole .parquet file"),
        ("apply dynamic_quantize a_scale.npy -o a.npy", "would overwrite"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_one_line_and_changes_no_file(command, tmp_path, line, message):
    last_is_nan = np.concatenate([X[:-1], X[-1:] * np.nan])
    pq.write_table(pa.table({"x": fixed_lists(last_is_nan), "ragged": [*X[:-1], X[0, :1]]}), tmp_path / "in.parquet")
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "in.parquet").read_bytes()[:-9])
    (tmp_path / "in.csv").write_text("x\n1\n")
    np.save(tmp_path / "a_scale.npy", X)
    np.save(tmp_path / "nameless.npy", X.astype(ml_dtypes.float8_e4m3fn))
    (tmp_path / "cut.arrows").write_bytes(arrow_body(pa.table({"x": [1.0]}))[:-8])
    duckdb.sql("SELECT 1.0::FLOAT AS x, INTERVAL 1 DAY AS wait").write_parquet(str(tmp_path / "interval.parquet"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (printed,) = command(line.format(port=free_port()), fails=True).splitlines()
    assert message in printed
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_terminal_gets_a_progress_bar(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    np.save(tmp_path / "in.npy", X)
    screen, terminal = pty.openpty()
    command("apply scale in.npy -o out.npy", stderr=terminal)
    assert "━" in os.read(screen, 1 << 16).decode(errors="ignore")
    os.close(screen), os.close(terminal)


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn", "float8_e5m2"])
def test_npy_as_numpy_saves_narrow_arrays(command, tmp_path, dtype):
    np.save(tmp_path / "in.npy", np.int8([1, -2, 3]).astype(oracle.dtype_of(dtype)))
    command(f"apply dequantize_linear in.npy -o out.npy --set scale=2 --set x_dtype={dtype}")
    assert np.load(tmp_path / "out.npy").tolist() == [2, -4, 6]


@pytest.mark.parametrize(("unit", "moment"), [("us", datetime(9999, 12, 31)), ("ns", 1_700_000_000_123_456_789)])
def test_sparks_timestamps_pass_through(command, tmp_path, unit, moment):
    table = pa.table({"x": [1.0], "at": pa.array([moment], pa.timestamp(unit))})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    command("apply scale a.parquet -o a.parquet")
    assert pq.read_table(tmp_path / "a.parquet", coerce_int96_timestamp_unit=unit).equals(table)
    assert pq.read_metadata(tmp_path / "a.parquet").schema.column(1).physical_type == "INT96"


def test_an_arrow_files_footer_metadata_is_kept(command, tmp_path):
    table = pa.table({"x": [1.0]})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema, metadata={"mine": "kept"}) as writer:
        writer.write_table(table)
    command("apply scale a.arrow -o a.arrow")
    assert pa.ipc.open_file(tmp_path / "a.arrow").metadata == {b"mine": b"kept"}
