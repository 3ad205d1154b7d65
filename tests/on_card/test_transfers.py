"""How many copies a call takes, and that cutting one into pieces changes no bit."""

import gc

import numpy as np
import pytest

from quantwire_kernels.backends import pinned, transfers
from quantwire_kernels.engine.sample_calls import make_call, sample_calls
from tests.card import streams
from tests.card.panel import panel
from tests.support import oracle
from tests.support.backends import Local
from tests.support.strategies import values


@pytest.fixture
def engine():
    return Local.named("triton").engine


@pytest.fixture
def small_pieces(monkeypatch):
    def shrink():
        monkeypatch.setattr(transfers, "PIECE_BYTES", 20_000)
        monkeypatch.setattr(transfers, "GATHER_BYTES", 2000)

    return shrink


def assert_same_results(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        assert list(mine) == list(theirs)
        for name in mine:
            oracle.assert_same_bits(mine[name].to_numpy(), theirs[name].to_numpy())


@pytest.mark.parametrize("label", ["layer_norm", "fused chain", "dynamic_quantize int8 rows"])
def test_a_small_call_takes_one_of_each(engine, label):
    call = sample_calls(3, 4096, "float32")[label]
    with panel.counting() as counted:
        engine.run(call)
    assert [counted[name] for name in ("uploads", "launches", "downloads", "synchronisations")] == [1, 1, 1, 1]


@pytest.mark.parametrize(("rows", "width"), [(67, 1024), (301, 130), (3, 20_001)])
def test_pieces_give_the_bits_of_the_whole(engine, small_pieces, rows, width):
    calls = [
        *sample_calls(rows, width, "float32").values(),
        make_call("l2_normalize", x=values("float64", (rows, width))),
    ]
    whole = [engine.run(call) for call in calls]
    small_pieces()
    for call, expected in zip(calls, whole, strict=True):
        with panel.counting() as counted:
            assert_same_results(engine.run(call), expected)
        assert counted["uploads"] > 1


def test_a_large_call_overlaps_its_upload_kernel_and_download(engine, small_pieces):
    small_pieces()
    panel.most_busy_streams = 0
    with panel.counting() as counted:
        engine.run(sample_calls(64, 1024, "float32")["layer_norm"])
    assert panel.most_busy_streams == 3 and counted["launches"] == counted["downloads"] == counted["uploads"] - 2 > 20


def test_a_large_batch_goes_in_groups_and_what_it_shares_goes_once(engine, small_pieces):
    call = make_call("rms_norm", weight=values("float32", 384))
    rows = [1, 2, 1, 90, 0, *[1] * 30]
    call = call._replace(
        items=[make_call("", x=values("float32", (n, 384), seed)).tensors for seed, n in enumerate(rows)]
    )
    with panel.counting() as counted:
        whole = engine.run(call)
    assert counted["uploads"] == counted["downloads"] == 1
    small_pieces()
    assert_same_results(engine.run(call), whole)


@pytest.mark.parametrize(("arguments", "launches"), [({}, 1), ({"dtype": "uint8"}, 2)])
def test_a_thousand_like_items_take_one_of_each(engine, arguments, launches):
    items = [make_call("", x=values("float32", (1 + seed % 3, 48), seed)).tensors for seed in range(1000)]
    with panel.counting() as counted:
        engine.run(make_call("dynamic_quantize", **arguments)._replace(items=items))
    assert [counted[name] for name in ("uploads", "launches", "downloads")] == [1, launches, 1]


def test_abandoned_work_ends_before_its_buffers_are_used_again(engine, small_pieces):
    small_pieces()
    call = make_call("scale", x=values("float32", 50_000), scale=2)
    engine.run(call)
    work = engine.plan(call).execute()
    for _ in range(4):
        next(work).synchronize()
    assert streams.busy()
    work.close()
    assert not streams.busy()


def test_pinned_memory_is_used_again_but_never_while_in_use(engine, monkeypatch):
    backend = engine.backend
    view = backend.allocate(70_000)[5:]
    address = view.ctypes.data - 5
    assert backend.allocate(70_000).ctypes.data != address
    del view
    assert backend.allocate(69_999).ctypes.data == address
    gc.collect()
    backend.trim()
    before = panel.pinned_bytes
    monkeypatch.setattr(pinned, "MAX_IDLE_BYTES", 1 << 20)
    for size in np.geomspace(1 << 16, 1 << 20, 40).astype(int).tolist():
        backend.allocate(size)
    assert 0 < panel.pinned_bytes - before <= 2 << 20
