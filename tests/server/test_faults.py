"""Start-up, device faults and shutdown."""

import http.client
import platform
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from quantwire import ArgumentError, Client, QuantwireError, UnavailableError
from tests.support import faulty_server as faults
from tests.support import oracle
from tests.support.backends import ON_GPU
from tests.support.bodies import binary_body, http_head, unframed
from tests.support.server import SERVER, environment, running_server, status_of, wait_until, write_pipelines
from tests.support.strategies import values

FAULTY = (sys.executable, "-m", "tests.support.faulty_server")


def ones(length):
    return np.ones(length, np.float32)


@pytest.fixture(scope="module")
def faulty_server(tmp_path_factory):
    gate = tmp_path_factory.mktemp("faulty") / "gate"
    with (
        running_server("--device", "cpu", "--stall-timeout", 1, command=FAULTY, GATE=str(gate)) as server,
        Client(server.url, retries=0) as client,
    ):
        yield server, client, gate


@pytest.fixture
def faulty(faulty_server):
    """Idle, with its gate shut: a test that watches the metrics must not see the calls of the one before."""
    server, _, gate = faulty_server
    gate.unlink(missing_ok=True)
    yield faulty_server
    gate.touch()
    wait_until(lambda: not server.metric("quantwire_inflight_bytes"))


def test_running_out_of_memory_fails_that_call_alone(faulty):
    server, client, _ = faulty
    with pytest.raises(UnavailableError, match="out of memory"):
        client.scale(ones(faults.OUT_OF_MEMORY))
    assert client.scale(ones(2), 3).tolist() == [3, 3] and server.is_ready()


def test_a_bug_is_logged_under_its_id_and_not_shown(faulty):
    server, client, _ = faulty
    with pytest.raises(QuantwireError, match="id=") as error:
        client.scale(ones(faults.BUG))
    assert "secret" not in str(error.value) and str(error.value).split()[-1] in server.log


def test_other_callers_are_served_during_a_compile(faulty):
    server, client, gate = faulty
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(client.scale, ones((1, faults.SLOW_COMPILE)))
        wait_until(lambda: server.metric("quantwire_inflight_bytes"))
        assert client.scale(ones(2), 3).tolist() == [3, 3] and not compiling.done()
        gate.touch()
        assert compiling.result().shape == (1, faults.SLOW_COMPILE)


def test_what_follows_a_long_call_on_its_connection_is_not_taken_for_a_stall(faulty):
    server, _, gate = faulty
    body = binary_body(ones(faults.SLOW))
    with server.connect() as connection:
        connection.sendall(http_head("/v1/ops/scale", len(body)) + body + http_head("/v1/ops/scale", 9))
        time.sleep(2)
        gate.touch()
        assert b" 200 " in connection.recv(100)


def test_a_caller_that_hangs_up_frees_its_queued_work(faulty):
    server, client, gate = faulty
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.scale, ones(faults.SLOW))
        held = wait_until(lambda: server.metric("quantwire_inflight_bytes"))
        with server.connect() as connection:
            body = binary_body(ones(faults.LEAVES_A_TRACE))
            connection.sendall(http_head("/v1/ops/scale", len(body)) + body)
            wait_until(lambda: server.metric("quantwire_inflight_bytes") > held)
        wait_until(lambda: server.metric("quantwire_inflight_bytes") == held)
        assert server.metric('quantwire_errors_total{code="hung_up"') and not running.done()
        gate.touch()
        running.result()
    assert client.scale(ones(2), 3).tolist() == [3, 3] and not gate.with_name("trace").exists()


@pytest.mark.parametrize(
    ("variable", "cause"), [("WRONG", "differs from the reference"), ("CANNOT_COMPILE", "C compiler")]
)
def test_kernels_that_fail_give_way_to_the_reference(variable, cause):
    with running_server("--device", "cpu", command=FAULTY, **{variable: "1"}) as server, Client(server.url) as client:
        ready = server.http.get("/readyz").json()
        assert ready["backend"] == "reference" and cause in ready["fallback"] and cause in server.log
        assert client.scale(ones(2), 3).tolist() == [3, 3]


@pytest.mark.skipif(ON_GPU, reason="the other tests take the device path on the GPU itself")
def test_the_device_path_in_the_interpreter(tmp_path):
    flags = "--pipelines", write_pipelines(tmp_path)
    with (
        running_server(*flags, command=FAULTY, wait=False, TRITON_INTERPRET="1") as server,
        Client(server.url) as client,
    ):
        wait_until(lambda: status_of(server.port, "/healthz") == 200)
        assert status_of(server.port, "/readyz") == 503
        wait_until(server.is_ready, 200)
        assert server.http.get("/readyz").json()["backend"] == "triton"
        compiles = server.metric("quantwire_compiles_total")
        with ThreadPoolExecutor(4) as pool:
            shapes = list(pool.map(lambda rows: client.run("embed_int8", ones((rows, 384)))["y"].shape, [1, 2, 16, 17]))
        assert shapes == [(rows, 384) for rows in (1, 2, 16, 17)]
        assert server.metric("quantwire_compiles_total") == compiles
        items, weight = [{"x": values("float16", (rows, 40))} for rows in (1, 7, 30)], values("float32", 40)
        for item, outputs in zip(items, client.batch("rms_norm", items, weight=weight), strict=True):
            oracle.assert_matches(outputs, "rms_norm", item["x"], weight=weight)
        assert server.metric("quantwire_compiles_total") == compiles + 1
        with pytest.raises(ArgumentError, match="batch item 1: x holds NaN"):
            client.batch("quantize_linear", [{"x": ones(3)}, {"x": ones(3) * np.nan}], scale=1)


def test_sigterm_in_the_middle_of_an_upload():
    x = values("float32", 1 << 20)
    body = binary_body(x, scale=2)
    with running_server("--device", "cpu") as server, server.connect() as connection:
        connection.sendall(http_head("/v1/ops/scale", len(body)) + body[:1000])
        wait_until(lambda: server.metric("quantwire_inflight_bytes"))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: status_of(server.port, "/readyz") == 503)
        refused = server.http.post("/v1/ops/scale", json={"x": [1]})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        wait_until(lambda: status_of(server.port, "/healthz") is None)
        connection.sendall(body[1000:])
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert unframed(reply.read())[1] == (x * 2).tobytes()
        assert server.process.wait(10) == 0


def start(*flags, command=SERVER, **variables):
    return subprocess.run([*command, *flags], env=environment(**variables), capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_check_prints_a_table():
    finished = start("--check")
    assert finished.returncode == 0, finished.stderr
    assert "GB/s" in finished.stdout and finished.stdout.count(" ok ") == 3 * 25


@pytest.mark.slow
def test_check_fails_on_a_mismatch():
    finished = start("--check", "--device", "cpu", command=FAULTY, WRONG="1")
    assert finished.returncode == 1 and "MISMATCH" in finished.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "set --api-key"),
        (["--host", ""], "set --api-key"),
        (["--api-key", "hunter2", "--no-auth"], "conflicts"),
        (["--api-key", "hunter2", "--port", "x"], "--port"),
        (["--device", "cuda:99"], "needs CUDA device 99"),
    ],
)
def test_a_wrong_start_says_why_in_one_line(flags, message):
    finished = start(*flags)
    assert finished.returncode == 1 and len(finished.stderr.splitlines()) == 1
    assert message in finished.stderr and "hunter2" not in finished.stderr


@pytest.mark.slow
def test_a_damaged_kernel_cache_heals(tmp_path):
    job = "import quantwire; assert quantwire.Client.local('cpu').transport.start().backend.name == 'cpu'"
    full_disk = (
        "import resource as r, signal as s; s.signal(s.SIGXFSZ, s.SIG_IGN); r.setrlimit(r.RLIMIT_FSIZE, (9, 9));"
    )

    def run(code):
        return start("-c", code, command=[sys.executable], NUMBA_CACHE_DIR=str(tmp_path)).returncode

    assert run(job) == 0
    files = list(tmp_path.glob("*/*.nb?"))
    assert files
    for path in files:
        path.write_bytes(b"")
    assert run(full_disk + job) == 0 and not any(map(Path.read_bytes, files))
    assert run(job) == 0 and all(map(Path.read_bytes, files))


def test_a_cpu_without_f16c_gets_the_reference():
    with running_server("--device", "cpu", NUMBA_CPU_NAME="generic") as server:
        assert server.http.get("/readyz").json()["backend"] == (
            "reference" if platform.machine() == "x86_64" else "cpu"
        )
