"""What `Client.local` promises beyond giving what a server gives."""

import asyncio
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from quantwire import ArgumentError, AsyncClient, Client, QuantwireError, StartError
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import sample_arguments
from tests.kernels.test_refusals import REFUSALS
from tests.support import oracle
from tests.support.server import environment, running_server, status_of
from tests.support.strategies import values

X = values("float32", (2048, 1024))


@pytest.fixture(scope="module")
def here(pipelines):
    return Client.local(pipelines=pipelines)


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True, **options)


def test_the_same_bits_and_offer_as_over_http(here, server):
    there = Client(server.url)
    for _, op, arguments in sample_arguments(70, 4099, "bfloat16"):
        for found, expected in zip(*(each.run(op, **arguments).items() for each in (here, there)), strict=True):
            assert found[0] == expected[0]
            oracle.assert_same_bits(found[1], expected[1])
    assert here.ops() | {"limits": None} == there.ops() | {"limits": None}


def test_the_same_errors_as_over_http(here, server):
    def refusal(client, op, x, arguments):
        with pytest.raises(QuantwireError) as raised:
            client.run(op, x, **arguments)
        return type(raised.value), str(raised.value)

    cases = [(op, x, arguments) for op, x, arguments, _ in REFUSALS]
    cases += [
        ("nothing", X[0], {}),
        ("embed_int8", X[0], {}),
        ("scale", np.ones((1,) * 9), {}),
        ("scale", [[1], []], {}),
    ]
    there = Client(server.url)
    assert [refusal(here, *case) for case in cases] == [refusal(there, *case) for case in cases]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_neither_x_nor_out_is_copied(wrap):
    here, x, out = Client.local("cpu"), wrap(X), wrap(np.zeros_like(X))
    here.layer_norm(x)
    tracemalloc.start()
    assert here.layer_norm(x, out=out) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes // 10 and np.array_equal(out, here.layer_norm(X))


def test_out_may_overlap_x_and_is_untouched_by_a_refusal(here):
    rows = X[:9].copy()
    here.scale(rows[:-1], 2, out=rows[1:])
    assert np.array_equal(rows[1:], X[:8] * 2)
    out = np.full(3, 7, np.int8)
    with pytest.raises(ArgumentError, match="NaN"):
        here.quantize_linear(np.float32([1, 2, np.nan]), 1, out=out)
    assert out.tolist() == [7, 7, 7]


@pytest.mark.parametrize("dtype", ["float64", "int32", "float32"])
def test_a_misaligned_out_is_written(here, dtype):
    out = np.frombuffer(bytearray(33), dtype, 4, offset=1)
    assert here.scale(np.arange(4, dtype=dtype), 2, out=out).tolist() == [0, 2, 4, 6]


def test_a_thread_may_outlive_the_main_one():
    finished = python(
        """
import threading, numpy as np, quantwire
qw = quantwire.Client.local("cpu")
threading.Thread(target=lambda: (threading.main_thread().join(), print(qw.scale(np.ones(1 << 20, "f"), 2)[-1]))).start()
"""
    )
    assert finished.stdout == "2.0\n", finished.stderr


def test_a_refused_call_leaves_nothing_in_the_cache_of_plans():
    here = Client.local("cpu")
    with pytest.raises(ArgumentError, match="junk"):
        here.scale([1], [2], junk="a" * 1000)
    assert here.transport.start()._look_up.cache_info().currsize == 0


def test_threads_share_one_client(here):
    def call(number):
        x = X[: 1 + 400 * (number % 5)]
        return np.array_equal(here.scale(x, number), x * np.float32(number))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(64)))


def test_a_forked_child_has_threads_and_torch():
    finished = python(
        """
import os, threading, numpy as np, torch, quantwire
qw, x = quantwire.Client.local("cpu"), np.ones((2048, 1024))
work = lambda: all((qw.layer_norm(each, bias=each[0]) == 1).all() for each in (x, x.astype("f4")))
assert work() and torch.ones(1 << 22).sum()
if not (child := os.fork()):
    os._exit(not (work() and threading.active_count() > 1))
assert os.waitpid(child, 0)[1] == 0
""",
        timeout=60,
    )
    assert finished.returncode == 0, finished.stderr


def test_nothing_global_changes_and_torch_waits_until_it_is_needed():
    finished = python(
        """
import ctypes, gc, logging, os, signal, sys, warnings, numpy as np, numba, quantwire
class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "arena ordblks smblks mapped mapped_bytes a b c d e".split()]
(mallinfo := ctypes.CDLL(None).mallinfo).restype = Mallinfo
def state():
    before, large = mallinfo().mapped, np.empty(64 << 20, "u1")
    logs = [(each.level, each.handlers[:]) for each in (logging.root, logging.getLogger("quantwire"))]
    signals = [signal.getsignal(each) for each in signal.valid_signals()]
    return mallinfo().mapped - before, logs, signals, dict(os.environ), np.geterr(), gc.get_freeze_count()
before = state()
qw = quantwire.Client.local("cpu")
qw.dynamic_quantize(qw.layer_norm(np.ones((2048, 1024), "f4")), "uint4")
assert not {"torch", "triton", "fastapi"} & set(sys.modules) and state() == before
import torch
settings = torch.get_num_threads(), warnings.filters[:]
warnings.simplefilter("error")
qw.scale(np.broadcast_to(np.ones(5000), 5000))
assert (torch.get_num_threads(), warnings.filters[1:]) == settings
"""
    )
    assert finished.returncode == 0, finished.stderr


def test_the_event_loop_runs_on_during_a_call_and_a_cancelled_call_has_ended(monkeypatch):
    began, release, run = threading.Event(), threading.Event(), Engine.run

    def held(*arguments):
        began.set()
        assert release.wait(20)
        return run(*arguments)

    async def main():
        out = np.zeros(2, np.float32)
        call = asyncio.ensure_future(AsyncClient.local("cpu").scale(np.float32([1, 2]), 3, out=out))
        await asyncio.to_thread(began.wait)
        call.cancel()
        await asyncio.sleep(0.05)
        assert not call.done()
        release.set()
        await asyncio.wait([call])
        assert call.cancelled() and out.tolist() == [3, 6]

    monkeypatch.setattr(Engine, "run", held)
    asyncio.run(main())


def test_wrong_settings_say_why(tmp_path):
    for settings, cause in (({"device": "gpu"}, "expected auto"), ({"pipelines": tmp_path / "gone"}, "cannot read")):
        with pytest.raises(StartError, match=cause):
            Client.local(**settings)


@pytest.fixture
def bare_command(tmp_path):
    """With no URL given, and a free port as the default address."""
    np.save(tmp_path / "in.npy", X[:3])

    def run(port):
        code = f"""
import sys, quantwire.client as client
client.DEFAULT_URL = "http://127.0.0.1:{port}"
import quantwire.cli as cli
sys.argv[1:] = "apply scale in.npy -o out.npy --set scale=2".split()
try:
    cli.main()
finally:
    assert "torch" not in sys.modules
"""
        return python(code, cwd=tmp_path)

    return run


def test_the_command_takes_a_server_at_the_default_address_and_otherwise_this_process(bare_command, tmp_path):
    with running_server("--device", "cpu") as server:
        assert bare_command(server.port).stderr == "" and server.metric("quantwire_calls_total") == 1
    os.remove(tmp_path / "out.npy")
    assert status_of(server.port, "/") is None
    finished = bare_command(server.port)
    assert finished.returncode == 0 and "so computing in this process" in finished.stderr
    assert np.array_equal(np.load(tmp_path / "out.npy"), X[:3] * 2)


def test_the_command_does_not_pass_over_a_server_that_wants_a_key(bare_command):
    with running_server("--device", "cpu", "--api-key", "key") as server:
        assert "--api-key" in bare_command(server.port).stderr
