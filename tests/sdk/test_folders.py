"""`apply` over folders, and `stats` over tables, files and folders."""

import json
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

from quantwire import ArgumentError, Client
from tests.support import oracle
from tests.support.bodies import ARROW, arrow_body, fixed_lists
from tests.support.strategies import values

X = values("float32", (300, 21)) + np.arange(300, dtype=np.float32)[:, None] / 50
PARTS = {
    "lang=en/part-00000.snappy.parquet": range(120),
    "lang=en/part-00001.snappy.parquet": range(0),
    "lang=fr%2Fca/000000_0": range(120, 299),
    "lang=_/part.parquet": range(299, 300),
}


def table_of(rows, width=21):
    """With a null row after the others."""
    lists = pa.array([*X[list(rows), :width], None][: len(rows) and None], pa.list_(pa.float32()))
    return pa.table({"id": pa.array([*rows, -1][: len(lists)], pa.int64()), "v": lists})


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture
def corpus(tmp_path):
    root = tmp_path / "corpus"
    for name, rows in PARTS.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table_of(rows), root / name)
        (root / name).with_name(f".{(root / name).name}.crc").write_bytes(b"crc")
    (root / "_temporary").mkdir()
    pq.write_table(table_of(range(9)), root / "_temporary" / "part.parquet")
    for name in ("_SUCCESS", "._SUCCESS.crc", "_common_metadata", "lang=en/empty.parquet"):
        (root / name).touch()
    return root


def test_a_folder_keeps_its_layout(apply, qw, corpus, tmp_path):
    run = apply("binarize", "corpus", "out", "v")
    kept = [name for name in names_in(corpus) if not name.endswith(".crc") and not name.startswith(("_t", "_c"))]
    assert names_in(tmp_path / "out") == kept and len(run.notes) == 2 and run.rows == 303
    for name, rows in PARTS.items():
        assert pq.ParquetFile(tmp_path / "out" / name).read() == qw.table("binarize", table_of(rows), "v")
    found = duckdb.sql(
        f"select lang, count(v) from read_parquet('{tmp_path}/out/*/part*') group by 1 order by 2"
    ).fetchall()
    assert found == [("_", 1), ("en", 120)]


def test_one_progress_bar_covers_a_folder(qw, corpus, tmp_path):
    from quantwire.files import apply as files
    from quantwire.files.settings import Settings

    steps = []
    files.apply(qw.transport, "truncate_dim", corpus, tmp_path / "out", ["v"], Settings(["size=4"]), steps.append)
    assert 0.9 < sum(steps) <= 1.0001 and min(steps) >= 0


def test_a_bad_part_is_named_and_leaves_nothing(apply, corpus, tmp_path):
    pq.write_table(pa.table({"v": [[1.0], [np.nan]]}), corpus / "lang=fr%2Fca" / "last.parquet")
    with pytest.raises(ArgumentError, match=r"last\.parquet: x holds NaN"):
        apply("quantize_range", "corpus", "out", "v", min=0, max=1)
    (corpus / "lang=fr%2Fca" / "last.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(ArgumentError, match=r"last\.parquet"):
        apply("binarize", "corpus", "out", "v")
    assert [path.name for path in tmp_path.iterdir()] == ["corpus"]


@pytest.mark.parametrize(
    ("op", "target", "extra", "cause"),
    [
        ("binarize", "corpus", None, "OUT must be new"),
        ("binarize", "corpus/out", None, "lies within"),
        ("binarize", "none/out", None, "cannot write"),
        ("binarize", "out", "_delta_log", "Delta table"),
        ("stats", "out.safetensors", "_delta_log", "Delta table"),
        ("stats", "out", None, "expected a .safetensors file"),
        ("stats", "corpus/ranges.safetensors", None, "for a part"),
    ],
)
def test_what_is_refused_changes_nothing(apply, corpus, tmp_path, op, target, extra, cause):
    if extra:
        (corpus / extra).mkdir()
    before = names_in(tmp_path)
    with pytest.raises(ArgumentError, match=cause):
        apply(op, "corpus", target, "v")
    assert names_in(tmp_path) == before


def test_calibrate_then_quantize_by_the_command(command, corpus, tmp_path):
    assert "holds min, max, mean, variance" in command("apply stats corpus -o r.safetensors --column v")
    oracle.assert_matches({name: load_file(tmp_path / "r.safetensors")[name] for name in oracle.STATS}, "stats", X)
    command("apply quantize_range corpus -o out --column v --set min=@r.safetensors:min --set max=@r.safetensors:max")
    codes = pq.ParquetFile(tmp_path / "out" / "lang=en" / "part-00000.snappy.parquet").read()["v"].to_pylist()
    assert codes == [*oracle.quantize_range(X[:120], X.min(0), X.max(0))["y"].tolist(), None]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "npy", "safetensors"])
@pytest.mark.parametrize("arguments", [{}, {"per_tensor": True}])
def test_stats_of_a_file_in_many_pieces(apply, tmp_path, kind, arguments):
    source = tmp_path / f"in.{kind}"
    {
        "parquet": lambda: pq.write_table(table_of(range(300)), source),
        "arrow": lambda: source.write_bytes(arrow_body(table_of(range(300)))),
        "npy": lambda: np.save(source, X),
        "safetensors": lambda: save_file({"v": X, "other": X}, source),
    }[kind]()
    apply("stats", source.name, "r.safetensors", *["v"] * (kind != "npy"), **arguments)
    stored = load_file(tmp_path / "r.safetensors")
    assert len(stored) == 4
    oracle.assert_matches({name: stored[name] for name in oracle.STATS}, "stats", X, **arguments)


def test_stats_never_replaces_its_input_and_names_several_tensors_apart(apply, tmp_path):
    save_file({"a": X, "b": X[:, :2].astype(np.float64)}, tmp_path / "m.safetensors")
    with pytest.raises(ArgumentError, match="would overwrite"):
        apply("stats", "m.safetensors", "m.safetensors", "a")
    apply(
        "chain", "m.safetensors", "r.safetensors", "*", steps=json.dumps([{"op": "scale", "scale": 2}, {"op": "stats"}])
    )
    stored = load_file(tmp_path / "r.safetensors")
    assert len(stored) == 8 and np.array_equal(stored["b_max"], X[:, :2].max(0) * 2)


def test_parts_of_another_width_or_without_rows_are_refused(apply, corpus):
    pq.write_table(table_of(range(3), width=5), corpus / "z.parquet")
    with pytest.raises(ArgumentError, match=r"z\.parquet: these rows are 5 wide, and those before them 21"):
        apply("stats", "corpus", "r.safetensors", "v")
    with pytest.raises(ArgumentError, match="no row to reduce over"):
        apply("stats", "corpus/lang=en/part-00001.snappy.parquet", "r.safetensors", "v")


def test_stats_of_a_table_is_one_row_however_it_is_cut(qw, server, monkeypatch):
    monkeypatch.setattr("quantwire.tables.PIECE_BYTES", 3000)
    table = pa.concat_tables([table_of(range(0)), table_of(range(100)).slice(100), table_of(range(300))])
    reply = server.http.post("/v1/ops/stats?column=v", content=arrow_body(table), headers=ARROW)
    for found in (qw.table("stats", table, "v"), pa.ipc.open_stream(reply.content).read_all()):
        oracle.assert_matches({name: np.float32(each) for name, (each,) in found.to_pydict().items()}, "stats", X)
    assert np.array_equal(qw.quantize_range(X, found["min"], found["max"]), qw.quantize_range(X, X.min(0), X.max(0)))
    assert qw.table("stats", table, "id", per_tensor=True)["max"].to_pylist() == [299]
    with pytest.raises(ArgumentError, match="mix the table's rows"):
        qw.table("stats", table, "v", axis=0)


def test_a_pipeline_that_ends_in_stats_is_merged_too(tmp_path, monkeypatch):
    from quantwire.files import apply as files
    from quantwire.files.settings import Settings

    monkeypatch.setattr("quantwire.files.chunks.PIECE_BYTES", 2000)
    text = "p: {input: {dtype: float32, shape: [-1, -1]}, steps: [{op: truncate_dim, size: 9}, {op: stats}]}"
    (tmp_path / "p.yaml").write_text(text)
    np.save(tmp_path / "in.npy", X)
    transport, steps = Client.local("cpu", tmp_path / "p.yaml").transport, []
    files.apply(transport, "p", tmp_path / "in.npy", tmp_path / "r.safetensors", [], Settings([]), steps.append)
    assert len(steps) > 5 and np.array_equal(load_file(tmp_path / "r.safetensors")["min"], X[:, :9].min(0))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_code_takes_about_a_byte_on_disk(command, tmp_path, monkeypatch, dtype):
    x = np.random.default_rng(0).random((200, 384), np.float32)
    pq.write_table(pa.table({"x": fixed_lists(x)}), tmp_path / "in.parquet", compression="none")
    monkeypatch.setattr("tests.sdk.conftest.COMMAND", (sys.executable, "-m", "quantwire.cli"))
    command(f"apply quantize_range in.parquet -o out.parquet --set min=0 --set max=1 --set dtype={dtype}")
    assert (tmp_path / "out.parquet").stat().st_size < 1.1 * x.size


def test_a_table_comes_back_as_the_frame_that_is_asked_for(qw):
    frame = pd.DataFrame({"v": list(X[:2])}, index=pd.Index(["a", "b"], name="key"))
    back = qw.table("truncate_dim", frame, "v", size=2, returns="pandas")
    assert list(back.index) == ["a", "b"] and np.array_equal(np.stack(back["v"]), X[:2, :2])
    back = qw.table("binarize", pl.DataFrame({"x": X[:2]}), returns="polars")
    assert isinstance(back, pl.DataFrame) and np.array_equal(back["x"].to_numpy(), np.packbits(X[:2] > 0, axis=1))
    assert isinstance(qw.table("binarize", frame, "v"), pa.Table)
    with pytest.raises(ArgumentError, match="returns is 'numpy'"):
        qw.table("binarize", frame, "v", returns="numpy")


@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
def test_a_frame_keeps_its_other_columns_exactly(qw):
    ids = [2**60 + 1, None]
    back = qw.table("binarize", pa.table({"id": ids, "x": fixed_lists(X[:2])}), returns="pandas")
    assert list(back["id"]) == ids
    frame = pd.DataFrame({0: pd.Series([2**60 + 1, 2], dtype=object), "v": list(X[:2])}).set_axis([7, 7])
    back = qw.table("dynamic_quantize", frame, "v", returns="pandas")
    assert list(back.columns) == [0, "v", "v_scale"] and back[0].equals(frame[0])
    assert np.array_equal(np.stack(back["v"]), qw.dynamic_quantize(X[:2])[0])
    assert np.array_equal(np.stack(frame["v"]), X[:2]) and list(frame.columns) == [0, "v"]
    assert list(qw.table("stats", frame, "v", returns="pandas")) == ["min", "max", "mean", "variance"]


def test_what_polars_cannot_hold_is_refused(qw):
    with pytest.raises(ArgumentError, match="Polars cannot hold"):
        qw.table("binarize", pa.table([fixed_lists(X[:1]), [1], [2]], ["x", "a", "a"]), returns="polars")


def test_a_tables_statistics_serve_as_they_are(qw):
    found = qw.table("stats", pa.table({"x": fixed_lists(X)}))
    codes = qw.quantize_range(X, min=found["min"][0], max=found["max"][0])
    assert np.array_equal(codes, qw.quantize_range(X, min=X.min(0), max=X.max(0)))
    with pytest.raises(ArgumentError, match="per_tensor=true"):
        qw.table("stats", pa.table({"x": X[:, 0]}))


def test_parts_that_pandas_wrote_without_values_take_the_type_of_the_others(apply, tmp_path):
    (tmp_path / "parts").mkdir()
    frame = pd.DataFrame({"v": [*X[:5], None], "note": None})
    for name, rows in {"a": frame[:0], "b": frame[:5], "c": frame[5:]}.items():
        rows.to_parquet(tmp_path / "parts" / f"{name}.parquet", index=False)
    apply("stats", "parts", "r.safetensors", "v")
    assert np.array_equal(load_file("r.safetensors")["max"], X[:5].max(0))
    apply("binarize", "parts", "bits", "v")
    assert pq.read_table("bits")["v"].to_pylist() == [*np.packbits(X[:5] > 0, axis=1).tolist(), None]
    assert pq.read_schema("bits/c.parquet").field("note").type == pa.null()


def test_the_current_folder_is_not_replaced(apply, corpus, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(ArgumentError, match="current folder"):
        apply("binarize", "corpus", "here", "v")
