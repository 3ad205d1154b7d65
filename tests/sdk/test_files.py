"""`apply` writes what reads back right, and changes nothing that it was not asked to."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from quantwire import ArgumentError, QuantwireError
from quantwire_protocol import safetensors
from quantwire_protocol.codecs.arrow.notes import SPARK_KEY
from tests.support import oracle
from tests.support.bodies import arrow_body, fixed_lists
from tests.support.server import environment, wait_until
from tests.support.strategies import values

X = values("float32", (60, 8))
FIXTURES = Path(__file__).parents[1] / "files"
KINDS = ["npy", "safetensors", "parquet", "arrow"]


def save(path, x):
    table = pa.table({"w": fixed_lists(x)})
    match path.suffix:
        case ".npy":
            np.save(path, x)
        case ".safetensors":
            save_file({"w": x}, path)
        case ".parquet":
            pq.write_table(table, path)
        case ".arrow":
            path.write_bytes(arrow_body(table, pa.ipc.new_file))


def load(path):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            entry = safetensors.read_header(file).entries["w"]
        return np.frombuffer(path.read_bytes()[entry.start : entry.stop], entry.spec().dtype).reshape(entry.shape)
    table = pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_file(path).read_all()
    return np.float32(table["w"].to_pylist())


def decode(apply, source, has_zero_point, **more):
    kind, names = source.rpartition(".")[2], ["scale", *["zero_point"] * has_zero_point]
    named = {name: f"@{source[:-4]}_{name}.npy" if kind == "npy" else f"w_{name}" for name in names}
    apply("dequantize_linear", source, f"back.{kind}", *["w"] * (kind != "npy"), **named | more)
    return load(Path(f"back.{kind}"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", oracle.QUANTIZED)
def test_what_is_quantized_comes_back_with_the_obvious_arguments(apply, qw, tmp_path, kind, dtype):
    @settings(max_examples=4)
    @given(
        st.sampled_from([(4, 8), (131, 6), (3, 5), (1, 2)]), st.sampled_from([None, 2, 4]), st.booleans(), st.booleans()
    )
    def check(shape, block_size, is_asymmetric, says_zero):
        x, is_asymmetric = values("float32", shape), dtype.startswith("u") or (is_asymmetric and "int" in dtype)
        blocks = {"block_size": block_size} if block_size else {}
        save(tmp_path / f"x.{kind}", x)
        try:
            apply("dynamic_quantize", f"x.{kind}", f"q.{kind}", dtype=dtype, symmetric=not is_asymmetric, **blocks)
        except ArgumentError as refusal:
            assert "even last axis" in str(refusal) and "t4" in dtype and shape[1] % 2
            return
        found = decode(
            apply, f"q.{kind}", is_asymmetric, **blocks, **{"zero_point": 0} if says_zero > is_asymmetric else {}
        )
        quantized = qw.dynamic_quantize(x, dtype, symmetric=not is_asymmetric, **blocks)
        oracle.assert_same_bits(found, qw.dequantize_linear(*quantized, **blocks))

    check()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["int8", "uint4", "int4", "float8_e4m3fn"])
def test_files_of_format_version_1_decode_with_the_arguments_that_they_needed(apply, qw, tmp_path, kind, dtype):
    shutil.copytree(FIXTURES / "version-1", tmp_path, dirs_exist_ok=True)
    is_tagged = kind in ("parquet", "arrow") or (kind, dtype) == ("safetensors", "float8_e4m3fn")
    relabel = {} if is_tagged or dtype == "int8" else {"x_dtype": dtype}
    expected = qw.dequantize_linear(*qw.dynamic_quantize(np.load("x.npy"), dtype))
    oracle.assert_same_bits(decode(apply, f"{dtype}.{kind}", dtype == "uint4", **relabel), expected)


def test_a_tag_goes_when_its_tensor_changes(apply, tmp_path):
    save(tmp_path / "x.safetensors", X)
    apply("dynamic_quantize", "x.safetensors", "q.safetensors", dtype="int4")
    assert b'"quantwire.dtype.w":"int4"' in (tmp_path / "q.safetensors").read_bytes()
    apply("scale", "q.safetensors", "q.safetensors", "w_scale")
    assert decode(apply, "q.safetensors", False).shape == X.shape
    assert b"quantwire" not in (tmp_path / "back.safetensors").read_bytes()


@pytest.mark.parametrize("out_exists", [False, True])
@pytest.mark.parametrize("name", ["w_scale.npy", "w_zero_point.npy"])
def test_an_unrelated_file_is_neither_overwritten_nor_passed_off_as_an_output(apply, tmp_path, name, out_exists):
    for each in ["x.npy", name, *["w.npy"] * out_exists]:
        np.save(each, X)
    before = contents(tmp_path)
    with pytest.raises(ArgumentError, match=name):
        apply("dynamic_quantize", "x.npy", "w.npy")
    assert contents(tmp_path) == before


def test_an_outputs_companions_go_with_it_unless_they_are_still_needed(apply, tmp_path):
    np.save("x.npy", X)
    apply("dynamic_quantize", "x.npy", "w.npy", dtype="uint8")
    apply("dynamic_quantize", "x.npy", "w.npy")
    assert contents(tmp_path).keys() == {"x.npy", "w.npy", "w_scale.npy"}
    scale = contents(tmp_path)["w_scale.npy"]
    apply("quantize_linear", "x.npy", "w.npy", scale="@w_scale.npy")
    apply("scale", "w.npy", "w.npy", scale=-1)
    os.rename("w.npy", "kept.npy"), shutil.copy("x.npy", "w.npy")
    apply("scale", "x.npy", "w.npy")
    for op, harm in (("dynamic_quantize", "overwrite"), ("quantize_linear", "seem to go with")):
        with pytest.raises(ArgumentError, match=rf"would {harm} .*w_scale\.npy"):
            apply(op, "x.npy", "w.npy", **{"scale": 1} if "linear" in op else {})
    assert contents(tmp_path)["w_scale.npy"] == scale


def test_a_file_that_an_argument_names_is_not_an_output(apply):
    np.save("x.npy", X), np.save("w.npy", X[0])
    with pytest.raises(ArgumentError, match="which this run reads"):
        apply("rms_norm", "x.npy", "w.npy", weight="@w.npy")
    save_file({"w": X, "gain": X[0]}, "a.safetensors")
    apply("rms_norm", "a.safetensors", "a.safetensors", "w", weight="@a.safetensors:gain")


def test_what_follows_the_data_is_kept_or_the_file_refused(apply, tmp_path):
    with open("two.npy", "wb") as file:
        np.save(file, X), np.save(file, X[:2])
    apply("scale", "two.npy", "two.npy", scale=2)
    with open("two.npy", "rb") as file:
        assert np.array_equal(np.load(file), X * 2) and np.array_equal(np.load(file), X[:2])
    save(tmp_path / "a.safetensors", X)
    with open("a.safetensors", "ab") as file:
        file.write(b"signature")
    with pytest.raises(QuantwireError, match="9 bytes after its last tensor"):
        apply("scale", "a.safetensors", "a.safetensors")


def test_a_link_is_replaced_and_what_it_pointed_to_is_not(apply):
    np.save("blob.npy", X)
    os.symlink("blob.npy", "link.npy"), os.link("blob.npy", "hard.npy")
    for name in ("link.npy", "hard.npy"):
        apply("scale", name, name, scale=2)
        assert np.array_equal(np.load(name), X * 2) and np.array_equal(np.load("blob.npy"), X)


def test_out_must_be_a_regular_file(apply):
    np.save("x.npy", X)
    os.mkfifo("pipe")
    with open("log", "w") as file:
        os.symlink(f"/proc/self/fd/{file.fileno()}", "stdout")
        for name in ("pipe", "stdout"):
            with pytest.raises(ArgumentError, match="not a regular file"):
                apply("scale", "x.npy", name)
    assert Path("pipe").is_fifo() and Path("stdout").is_symlink()


@pytest.mark.parametrize("mode", [0o664, 0o400])
def test_the_mode_and_the_owner_stay_and_a_stale_checksum_goes(apply, tmp_path, mode):
    save(path := tmp_path / "part.parquet", X)
    Path(".part.parquet.crc").touch()
    owner = (1234, 5678) if os.getuid() == 0 else (os.getuid(), os.getgid())
    path.chmod(mode), os.chown(path, *owner)
    apply("scale", path, path)
    assert (path.stat().st_mode & 0o7777, path.stat().st_uid, path.stat().st_gid) == (mode, *owner)
    assert list(contents(tmp_path)) == ["part.parquet"]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_no_signal_leaves_anything_behind(tmp_path, server, number):
    np.save(tmp_path / "x.npy", X)
    before = contents(tmp_path)
    held = (
        "import time, quantwire.cli as cli, quantwire.files.drafts as drafts;"
        "drafts._Draft.sync = lambda _: (print(flush=True), time.sleep(60)); cli.main()"
    )
    command = [sys.executable, "-c", held, "apply", "dynamic_quantize", "x.npy", "-o", "x.npy", "--url", server.url]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        wait_until(process.poll)
    assert contents(tmp_path) == before


def test_a_signal_ends_the_run_even_if_its_exception_is_dropped(tmp_path, server):
    np.save(tmp_path / "x.npy", X)
    before = contents(tmp_path)
    careless = (
        "import signal, contextlib, quantwire.cli as cli, quantwire.files.apply as files\n"
        "def drop(_):\n"
        "    with contextlib.suppress(BaseException): signal.raise_signal(signal.SIGTERM)\n"
        "files.require_known = drop; cli.main()"
    )
    command = [sys.executable, "-c", careless, "apply", "dynamic_quantize", "x.npy", "-o", "x.npy", "--url", server.url]
    assert subprocess.run(command, cwd=tmp_path, env=environment(), check=False).returncode == 128 + signal.SIGTERM
    assert contents(tmp_path) == before


def test_several_columns(apply, qw):
    pq.write_table(pa.table({"a": fixed_lists(X), "b": fixed_lists(-X), "c": fixed_lists(X)}), "t.parquet")
    apply("dynamic_quantize", "t.parquet", "t.parquet", "a", "b")
    table = pq.read_table("t.parquet")
    assert table.column_names == ["a", "b", "c", "a_scale", "b_scale"]
    assert table["b"].to_pylist() == qw.dynamic_quantize(-X)[0].tolist() != table["a"].to_pylist()
    apply("dequantize_linear", "t.parquet", "t.parquet", "a", "b", scale="{name}_scale")
    np.testing.assert_allclose(pq.read_table("t.parquet")["b"].to_pylist(), -X, atol=0.02)
    save_file({"w": X, "v": X, "u": X}, "t.safetensors")
    assert apply("scale", "t.safetensors", "t.safetensors", "w", "[vw]", scale=2).rows == 2 * len(X)
    assert np.array_equal(load(Path("t.safetensors")), X * 2)


def test_each_column_keeps_its_codec(apply):
    table = pa.table({"id": range(60), "w": fixed_lists(X), "text": ["a"] * 60})
    pq.write_table(table, "t.parquet", compression={"id": "gzip", "w.list.element": "zstd", "text": "none"})
    apply("dynamic_quantize", "t.parquet", "t.parquet", "w")
    group = pq.read_metadata("t.parquet").row_group(0)
    assert [group.column(index).compression for index in range(3)] == ["GZIP", "ZSTD", "UNCOMPRESSED"]


def test_a_type_that_would_be_lost_is_refused(apply):
    with pytest.raises(ArgumentError, match="column 'place' back with its type, Geography"):
        apply("scale", FIXTURES / "geography.parquet", "out.parquet")


def test_the_older_forms_of_lz4_and_of_arrow_streams(apply, tmp_path):
    apply("scale", FIXTURES / "spark-lz4.parquet", "out.parquet", "w", scale=2)
    assert load(tmp_path / "out.parquet").tolist() == (2 * load(FIXTURES / "spark-lz4.parquet")).tolist()
    table, legacy = pa.table({"w": fixed_lists(X)}), pa.ipc.IpcWriteOptions(use_legacy_format=True)
    with pa.ipc.new_stream("old.arrows", table.schema, options=legacy) as writer:
        writer.write_table(table)
    apply("scale", "old.arrows", "new.arrows")
    assert pa.ipc.open_stream("new.arrows").read_all().equals(table)


@pytest.mark.parametrize("nulls", [40, 9000])
def test_null_rows_before_the_first_real_one(apply, nulls):
    pq.write_table(pa.table({"x": [None] * nulls + [[[3.0, 4], [0, 2]]]}), "t.parquet", row_group_size=20)
    apply("layer_norm", "t.parquet", "t.parquet", epsilon=0, weight="[1, 2]", begin_norm_axis=1)
    assert pq.read_table("t.parquet")["x"].null_count == nulls


def test_sparks_note_describes_the_result(apply):
    """Spark read a file with this note: the new columns, and both timestamps as they were, in two time zones."""
    apply("dynamic_quantize", FIXTURES / "spark-lz4.parquet", "out.parquet", "w")
    note = pq.read_metadata("out.parquet").metadata[SPARK_KEY]
    assert json.loads(note) == json.loads((FIXTURES / "spark-note.json").read_text())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SPARK_KEY, SPARK_KEY.upper()),
        np.array([["2024-03-01T12"], ["9999-12-31"]], "M8[us]").view("V8").ravel().tolist(),
    ],
    ids=["no note", "a year that pandas would wrap"],
)
def test_a_timestamp_becomes_int96_only_where_it_keeps_its_meaning(apply, tmp_path, old, new):
    (tmp_path / "t.parquet").write_bytes((FIXTURES / "spark-lz4.parquet").read_bytes().replace(old, new))
    with pytest.raises(ArgumentError, match="column 'local' back with its type, Timestamp"):
        apply("scale", "t.parquet", "out.parquet", "w")


@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
def test_pandas_reads_a_frame_whose_labels_were_numbers(apply):
    pd.DataFrame({0: list(X), 1: range(60)}, index=range(5, 65)).to_parquet("t.parquet")
    apply("dynamic_quantize", "t.parquet", "t.parquet", "0")
    frame = pd.read_parquet("t.parquet")
    assert list(map(str, frame.columns)) == ["0", "1", "0_scale"] and frame.index[0] == 5


def test_text_views_are_written_once_and_a_batchs_own_metadata_is_not_lost(apply, tmp_path):
    text = pa.array([str(row) * 500 for row in range(100, 160)], pa.string_view())
    batch = pa.record_batch({"w": fixed_lists(X.repeat(20, 1)), "text": text})
    for name, metadata in (("plain.arrow", None), ("noted.arrow", {"k": "v"})):
        with pa.ipc.new_file(name, batch.schema) as writer:
            writer.write_batch(batch, custom_metadata=metadata)
    apply("scale", "plain.arrow", "out.arrow", "w")
    assert pa.ipc.open_file("out.arrow").read_all().equals(pa.table(batch))
    assert os.path.getsize("out.arrow") < 2 * os.path.getsize("plain.arrow")
    with pytest.raises(ArgumentError, match="metadata of its own"):
        apply("scale", "noted.arrow", "out.arrow", "w")


def test_fp4_rows_that_safetensors_cannot_hold_are_refused(apply):
    save_file({"w": X[:2, :3].copy()}, "a.safetensors")
    with pytest.raises(ArgumentError, match="even last axis"):
        apply("dynamic_quantize", "a.safetensors", "b.safetensors", dtype="float4_e2m1fn")
