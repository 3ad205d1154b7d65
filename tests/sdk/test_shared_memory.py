"""`shared_memory=True`. The other SDK tests run through it too."""

import asyncio
import errno
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pytest
import torch

from quantwire import ArgumentError, AsyncClient, Client, TooLargeError, TransportError
from quantwire.transports import shared_memory
from quantwire_protocol.segments import FOLDER
from tests.support.bodies import fixed_lists
from tests.support.server import environment, free_port, running_server, wait_until
from tests.support.strategies import values

X = values("float32", (300, 256))


@pytest.fixture
def qw(sharing_server):
    with Client(sharing_server.url, retries=0, shared_memory=True) as client:
        yield client


def on_the_socket(server):
    return server.metric("quantwire_received_bytes_total") + server.metric("quantwire_sent_bytes_total")


def segments_of(client):
    pool = client.transport._segments()
    return {*pool.lent, *pool._idle}


def test_large_tensors_stay_off_the_socket(qw, sharing_server):
    qw.scale(X, 3, out_dtype="float64")  # This shows that the op's outputs may outgrow x.
    before, here = on_the_socket(sharing_server), Client.local("cpu")
    assert np.array_equal(qw.scale(X, 2, out_dtype="float64"), X.astype(np.float64) * 2)
    assert torch.equal(qw.scale(torch.from_numpy(X).T, 2), torch.from_numpy(X).T * 2)
    codes, scale = qw.dynamic_quantize(X)
    assert np.array_equal(qw.dequantize_linear(codes.copy(), scale), here.dequantize_linear(*here.dynamic_quantize(X)))
    items = [{"x": X[:rows]} for rows in range(40)] + [{"x": X[:, :200]}]
    assert all(
        np.array_equal(a["y"], b["x"] * 3) for a, b in zip(qw.batch("scale", items, scale=3), items, strict=True)
    )
    table = pa.table({"x": fixed_lists(X)})
    assert qw.table("l2_normalize", table) == here.table("l2_normalize", table)
    assert on_the_socket(sharing_server) - before < 10_000


def test_arrays_from_empty_are_not_copied(qw):
    x, out = qw.empty(X.shape, "float32"), qw.empty((2, *X.shape), np.float32)
    x[:], out[:] = X, 0
    qw.scale(np.ones(1, np.float32))
    before = segments_of(qw)
    assert qw.scale(x, 2, out=out[1]).base is not None and segments_of(qw) == before
    assert np.array_equal(out[1], X * 2) and not out[0].any()
    assert np.array_equal(qw.scale(x, 3, out=x), X * 3)


def test_a_refused_call_leaves_a_shared_out_as_it_was(qw):
    out, spoiled = qw.empty(X.shape, "int8"), X.copy()
    out[:], spoiled[-1, -1] = 7, np.nan
    with pytest.raises(ArgumentError, match="NaN"):
        qw.quantize_linear(spoiled, 1, out=out)
    with pytest.raises(ArgumentError, match="expected uint8"):
        qw.quantize_linear(X, 1, dtype="uint8", out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(("shape", "dtype"), [(-1, "float32"), ((2, 2.5), "float32"), (3, "complex64"), (3, "none")])
def test_empty_refuses_what_no_call_takes(qw, shape, dtype):
    with pytest.raises(Exception, match="expected"):
        qw.empty(shape, dtype)


def test_no_result_is_changed_by_a_later_call_however_many_are_kept(qw, monkeypatch):
    monkeypatch.setattr(shared_memory, "MAX_LENT", 8)
    with ThreadPoolExecutor(4) as pool:
        corners = list(pool.map(lambda scale: qw.scale(X, scale)[-1, 5:], range(100)))
    assert all(np.array_equal(corner, X[-1, 5:] * np.float32(scale)) for scale, corner in enumerate(corners))
    assert len(segments_of(qw)) <= 8 + 2 * 4 + 1


def test_nor_is_one_that_a_fork_has_kept(qw):
    context = multiprocessing.get_context("fork")
    result, is_reused = qw.scale(X, 2), context.Event()

    def check():
        is_reused.wait(20)
        os._exit(not (np.array_equal(result, X * 2) and np.array_equal(qw.scale(result, 2), X * 4)))

    child = context.Process(target=check)
    child.start()
    result = None
    assert all(np.array_equal(each, X * 5) for each in [qw.scale(X, 5) for _ in range(3)])
    is_reused.set()
    child.join()
    assert child.exitcode == 0


def test_memory_that_an_unanswered_call_may_yet_write_is_not_used_again(sharing_server):
    lost = []

    class Lossy(httpx.HTTPTransport):
        def handle_request(self, request):
            if request.url.path.startswith("/v1") and not lost:
                lost.append(request.read())
                raise httpx.ReadTimeout("lost")
            return super().handle_request(request)

    with Client(sharing_server.url, retries=0, shared_memory=True, transport=Lossy()) as qw:
        with pytest.raises(TransportError):
            qw.scale(X, 2)
        results = [qw.scale(X, 3) for _ in range(3)]
        sharing_server.http.post("/v1/ops/scale", content=lost[0], headers={"Content-Type": "application/x-quantwire"})
        assert all(np.array_equal(each, X * 3) for each in results)


def test_an_attempt_that_arrives_after_its_retry_changes_no_result(sharing_server):
    held = []

    class Late(httpx.HTTPTransport):
        def handle_request(self, request):
            if request.url.path.startswith("/v1") and not held:
                held.append(request.read())
                return httpx.Response(504)
            return super().handle_request(request)

    with Client(sharing_server.url, shared_memory=True, transport=Late()) as qw:
        x = qw.empty(X.shape)
        x[:] = X
        result = qw.scale(x, 2)
        x[:] = 50
        sharing_server.http.post("/v1/ops/scale", content=held[0], headers={"Content-Type": "application/x-quantwire"})
        assert np.array_equal(result, X * 2)


def test_any_row_of_a_shared_array_will_do_for_out(qw):
    out = qw.empty((4, 3))
    assert qw.scale(np.ones(3, np.float32), 2, out=out[1]).tolist() == out[1].tolist() == [2, 2, 2]


def test_a_client_outlives_the_server_and_the_loss_of_its_regions():
    port = free_port()
    qw = Client(f"127.0.0.1:{port}", shared_memory=True)
    x = qw.empty(X.shape, X.dtype)
    x[:] = X
    for _ in range(2):
        with running_server("--shared-memory", port=port) as server:
            for scale in (2, 3):
                assert np.array_equal(qw.scale(x, scale), X * scale) and on_the_socket(server) < 5000
                server.http.post("/v2/systemsharedmemory/unregister")


def test_a_killed_client_leaves_nothing(sharing_server):
    script = (
        "import sys, numpy, quantwire; qw = quantwire.Client(sys.argv[1], shared_memory=True); "
        "kept = qw.scale(numpy.ones(100_000, 'f')), qw.empty(5); "
        "print(*qw.transport._segments().lent, *qw.transport._segments()._idle, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, sharing_server.url], env=environment(), **pipes) as client:
        names, maps = client.stdout.readline().decode().split(), Path(f"/proc/{sharing_server.process.pid}/maps")
        Client(sharing_server.url, shared_memory=True)  # Which sweeps, and must leave those of the living.
        assert len(names) > 2 and all((FOLDER / name).stat().st_mode & 0o777 == 0o600 for name in names)
        assert any(name in maps.read_text() for name in names)
        client.kill()
    wait_until(lambda: not any(name in maps.read_text() or (FOLDER / name).exists() for name in names))


def test_when_shared_memory_is_full_the_socket_serves(qw, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    qw.scale(np.ones(1, np.float32))
    monkeypatch.setattr(os, "posix_fallocate", full)
    assert np.array_equal(qw.scale(X, 2), X * 2)
    with pytest.raises(TooLargeError, match="No space left"):
        qw.empty(X.shape)


def test_a_server_that_cannot_reach_it_is_refused_by_name(server):
    with pytest.raises(ArgumentError, match=r"cannot reach this process's memory.*--shared-memory"):
        Client(server.url, shared_memory=True).scale(np.ones(1, np.float32))


def test_idle_segments_are_bounded_and_closing_frees_them(qw):
    for rows in range(100, 6000, 50):
        qw.scale(np.ones((rows, 100), np.float32))
    kept = qw.scale(X)
    names = segments_of(qw)
    assert 0 < len(names) <= 17
    qw.close()
    del kept
    assert not any((FOLDER / name).exists() for name in names)


def test_async_and_pickled(sharing_server):
    async def main():
        async with pickle.loads(pickle.dumps(AsyncClient(sharing_server.url, shared_memory=True))) as qw:
            return await asyncio.gather(*(qw.scale(X, scale) for scale in range(8)))

    before = on_the_socket(sharing_server)
    assert all(np.array_equal(each, X * scale) for scale, each in enumerate(asyncio.run(main())))
    assert on_the_socket(sharing_server) - before < 10_000
