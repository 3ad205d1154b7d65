"""A real `quantwire-server --device cuda`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from quantwire import ArgumentError, Client, UnavailableError
from tests.card.panel import Panel
from tests.support import oracle, vectors
from tests.support.server import ROOT, environment, running_server, status_of, wait_until, write_pipelines
from tests.support.strategies import values

ON_CARD = (sys.executable, "-m", "tests.card")
INSTALLED = (*ON_CARD, Path(sys.executable).with_name("quantwire-server"))
IMPATIENT = (*ON_CARD, "-m", "tests.support.impatient_server")
MIB = 1 << 20


@contextmanager
def served(folder, command, *flags):
    with (
        running_server("--device", "cuda", *flags, command=command, SIMULATED_PANEL=str(folder / "panel")) as server,
        Client(server.url, retries=0) as client,
    ):
        server.panel, server.client = Panel.in_file(folder / "panel"), client
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("card")
    with served(folder, INSTALLED, "--pipelines", write_pipelines(folder)) as running:
        yield running


def counts_of(server, call):
    """The least of several tries, since the server also probes its card now and then."""
    found = []
    for _ in range(3):
        with server.panel.counting() as counted:
            call()
        found.append([counted[name] for name in ("uploads", "launches", "downloads", "synchronisations")])
    return min(found)


def test_it_gets_ready_with_no_fallback(server):
    ready = {"status": "ready", "backend": "triton", "device": "cuda:0", "fallback": None}
    assert server.http.get("/readyz").json() == ready


def test_distilgpt2_matches_torch(server):
    compiles = server.metric("quantwire_compiles_total")
    with server.panel.counting() as counted:
        script = ROOT / "examples" / "distilgpt2_layer_norm.py"
        subprocess.run([sys.executable, script, server.url], env=environment(), check=True)
    assert counted["launches"] >= 2 and server.metric("quantwire_compiles_total") == compiles


def test_the_conformance_vectors(server):
    for path in vectors.PATHS[::4]:
        vectors.check_vector(path, server.client.run)


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("encoding", ["binary", "base64"])
def test_the_tensors_of_a_call_go_up_in_one_copy_and_come_down_in_one(server, rows, encoding):
    x, weight, client = values("float32", (rows, 4096)), values("float32", 4096), Client(server.url, encoding=encoding)
    oracle.assert_matches(
        client.run("layer_norm", x, weight=weight, bias=weight), "layer_norm", x, weight=weight, bias=weight
    )
    assert counts_of(server, lambda: client.layer_norm(x, weight, weight)) == [1, 1, 1, 1]
    assert counts_of(server, lambda: client.dynamic_quantize(x)) == [1, 1, 1, 1]


def test_batches_and_pipelines_too(server):
    items = [{"x": values("float32", (rows, 384))} for rows in range(1, 8)]
    assert counts_of(server, lambda: server.client.batch("embed_int8", items)) == [1, 1, 1, 1]
    with pytest.raises(ArgumentError, match="batch item 1: x holds NaN"):
        server.client.batch("quantize_linear", [items[0], {"x": np.float32([np.nan])}], scale=1)


def test_a_small_call_does_not_wait_behind_a_large_ones_transfers(server):
    x = values("float32", 4 * MIB)
    with ThreadPoolExecutor() as pool:
        with server.panel.switched(stalls_from_bytes=MIB):
            before = server.panel.launches
            large = pool.submit(server.client.scale, x, 2)
            wait_until(lambda: server.panel.launches >= before + 3)
            assert server.client.scale(x[:9], 3).tolist() == (x[:9] * 3).tolist() and not large.done()
        assert np.array_equal(large.result(), x * 2)


def test_a_full_card_fails_that_call_alone(server):
    with server.panel.switched(is_full=True), pytest.raises(UnavailableError, match="out of memory"):
        server.client.scale(np.ones(2, np.float32))
    assert server.client.scale(np.ones(2, np.float32), 3).tolist() == [3, 3] and server.is_ready()


def assert_fails_and_exits(server):
    wait_until(lambda: status_of(server.port, "/healthz") == 503)
    assert {status_of(server.port, path) for path in ("/readyz", "/v2/health/live")} == {503}
    assert server.process.wait(20) == 1 and "CRITICAL the device" in server.log


@pytest.mark.parametrize("size", [16, 4 * MIB], ids=["small", "large"])
def test_a_card_that_dies_in_a_call_gives_503_and_exit_status_1(tmp_path, size):
    with served(tmp_path, IMPATIENT) as server, ThreadPoolExecutor() as pool:
        server.panel.stalls_from_bytes = 1
        call = pool.submit(server.client.scale, np.ones(size, np.float32))
        wait_until(lambda: server.metric("quantwire_inflight_bytes"))
        server.panel.is_dead = True
        assert isinstance(call.exception(), UnavailableError)
        assert_fails_and_exits(server)


def test_so_does_one_whose_death_first_shows_in_pinning_a_body(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_SECONDS", "3600")
    with served(tmp_path, IMPATIENT) as server:
        server.panel.is_dead = True
        with pytest.raises(UnavailableError, match="the device failed"):
            server.client.scale(np.ones(MIB, np.float32))
        assert_fails_and_exits(server)


@pytest.mark.parametrize("switch", ["is_dead", "stalls_from_bytes"])
def test_a_card_that_dies_or_hangs_while_idle(tmp_path, switch):
    with served(tmp_path, IMPATIENT) as server, server.panel.switched(**{switch: 1}):
        assert_fails_and_exits(server)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"SIMULATED_DRIVER": "12040"}, "needs NVIDIA driver 580"), ({"SIMULATED_CARD": "70"}, "compute capability 7.0")],
)
def test_a_gpu_that_torch_cannot_use_is_named_at_start(variables, cause):
    refused = subprocess.run(
        [*INSTALLED, "--device", "cuda"], env=environment(**variables), capture_output=True, text=True
    )
    assert refused.returncode == 1 and cause in refused.stderr and len(refused.stderr.splitlines()) == 1
    with running_server(command=INSTALLED, **variables) as server:
        ready = server.http.get("/readyz").json()
        assert (
            ready["device"] == "cpu" and cause in ready["fallback"] and "WARNING" in server.log and cause in server.log
        )
