"""`--uds` and `--workers`."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from quantwire import AsyncClient, Client, TransportError, UnavailableError
from tests.support.bodies import binary_body, http_head, unframed
from tests.support.server import SERVER, environment, free_port, running_server, status_of, wait_until, write_pipelines
from tests.support.strategies import values

X = values("float32", (300, 1024))
MIB = 1 << 20


def refusal(*flags):
    command = [*SERVER, "--port", str(free_port()), *map(str, flags)]
    finished = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    assert finished.returncode == 1 and "Traceback" not in finished.stderr
    return finished.stderr


def test_a_unix_socket_from_start_to_end(tmp_path):
    path = tmp_path / "q w.sock"
    with running_server("--uds", path):  # It is killed, and leaves the file.
        assert path.stat().st_mode & 0o777 == 0o660
        assert "Address already in use" in refusal("--uds", path)
    with pytest.raises(TransportError, match=r"q w\.sock.*refused"):
        Client(f"unix://{path}", retries=0).ops()
    with running_server("--uds", path) as server:
        assert np.array_equal(Client(f"unix://{path}").scale(X, 2), X * 2)
        assert np.array_equal(asyncio.run(AsyncClient(f"unix:{path}").scale(X, 2)), X * 2)
        command = [sys.executable, "-m", "quantwire.cli", "ops", "--url", f"unix://{path}"]
        assert "layer_norm" in subprocess.check_output(command, env=environment(), text=True)
        server.process.terminate()
        assert server.process.wait(30) == 0 and not path.exists()


def test_what_cannot_start(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    assert "cannot listen on" in refusal("--uds", path) and path.read_text() == "mine"
    assert "conflicts with --workers" in refusal("--workers", 2, "--shared-memory")
    zero = "p: {input: {dtype: float32, shape: [2]}, steps: [{op: quantize_linear, scale: [0, 1]}]}"
    assert "scale holds 0" in refusal("--workers", 2, "--pipelines", write_pipelines(tmp_path, zero))


@pytest.fixture
def two(tmp_path):
    flags = "--workers", 2, "--device", "cpu", "--uds", tmp_path / "s", "--max-inflight-bytes", "64MiB"
    with running_server(*flags, "--pipelines", write_pipelines(tmp_path)) as server:
        yield server


def workers(server):
    return [each for each in psutil.Process(server.process.pid).children() if "spawn_main" in " ".join(each.cmdline())]


def on_each_worker(server, connect):
    """What `connect` gives while each worker in turn is the only one that accepts."""
    made = []
    for other in workers(server):
        other.suspend()
        try:
            made.append(connect())
        finally:
            other.resume()
    return made


def connected(server):
    client = Client(server.url, retries=0)
    client.scale(X)
    return client


def test_the_metrics_and_the_budget_are_the_whole_servers(two):
    clients = on_each_worker(two, lambda: connected(two))
    assert on_each_worker(two, lambda: two.fresh_metric("quantwire_calls_total")) == [2, 2]
    assert len(set(on_each_worker(two, lambda: two.fresh_metric("process_start_time_seconds")))) == 1
    large = values("float32", 6 * MIB)  # With its result, three quarters of the budget.
    for client in clients:
        assert np.array_equal(client.scale(large, 2), large * 2)
    with two.connect() as holder:
        holder.sendall(http_head("/v1/ops/scale", large.nbytes))
        wait_until(lambda: two.fresh_metric("quantwire_inflight_bytes") > large.nbytes)
        for client in clients:
            with pytest.raises(UnavailableError, match="full"):
                client.scale(large)
    for client in clients:
        client.scale(large)


def test_a_burst_of_connections_is_shared(two):
    def held():
        return [sum(each.status == "ESTABLISHED" for each in worker.net_connections("tcp")) for worker in workers(two)]

    with ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(two.connect())
        wait_until(lambda: sum(held()) >= 200)
        assert min(held()) > 0


def test_a_worker_that_dies_is_replaced_and_no_caller_is_told_to_wait(two, tmp_path):
    def holding():
        holder = stack.enter_context(two.connect())
        before = two.fresh_metric("quantwire_inflight_bytes")
        holder.sendall(http_head("/v1/ops/scale", 10 * MIB))
        return wait_until(lambda: two.fresh_metric("quantwire_inflight_bytes") > before)

    (tmp_path / "pipelines.yaml").unlink()  # A replacement has what the others have.
    with ExitStack() as stack:
        on_each_worker(two, holding)
        held = two.fresh_metric("quantwire_inflight_bytes")
        workers(two)[0].kill()
        wait_until(lambda: two.fresh_metric("quantwire_inflight_bytes") == held / 2)

    def serves_meanwhile():
        assert status_of(two.port, "/readyz") == 200
        with Client(f"unix://{tmp_path}/s", retries=0) as client:
            client.run("embed_int8", X[:, :384])
        return two.fresh_metric("quantwire_warm_workers") == 2

    wait_until(serves_meanwhile, 120)
    assert two.fresh_metric("quantwire_replaced_workers_total") == 1
    assert len(on_each_worker(two, lambda: Client(two.url, retries=0).run("embed_int8", X[:, :384]))) == 2


def test_all_workers_drain(two, tmp_path):
    body, processes = binary_body(X, scale=2), workers(two)

    def uploading():
        connection, before = two.connect(), two.fresh_metric("quantwire_inflight_bytes")
        connection.sendall(http_head("/v1/ops/scale", len(body)) + body[:1000])
        wait_until(lambda: two.fresh_metric("quantwire_inflight_bytes") > before)
        return connection

    connections = on_each_worker(two, uploading)
    two.process.send_signal(signal.SIGTERM)
    wait_until(lambda: status_of(two.port, "/readyz") != 200)
    for connection in connections:
        with connection, connection.makefile("rb") as reply:
            connection.sendall(body[1000:])
            assert unframed(reply.read().partition(b"\r\n\r\n")[2])[1] == (X * 2).tobytes()
    assert two.process.wait(30) == 0 and not any(each.is_running() for each in processes)
    assert not (tmp_path / "s").exists() and "Traceback" not in two.log


def test_a_stopped_worker_does_not_hold_up_the_supervisor(two):
    stopped, killed = workers(two)
    stopped.suspend()
    try:
        killed.kill()
        wait_until(lambda: not killed.is_running())
    finally:
        stopped.resume()


def test_workers_end_with_a_killed_supervisor(two):
    two.process.kill()
    two.process.wait()
    wait_until(lambda: status_of(two.port, "/healthz") is None, 30)
