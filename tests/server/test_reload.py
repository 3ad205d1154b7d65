"""SIGHUP, named keys, and mistakes at the start."""

import gc
import json
import signal
import socket
import subprocess
import sys
import weakref

import numpy as np
import psutil
import pytest

from quantwire import AuthError, Client, NotFoundError, StartError
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_kernels.engine.warmup import prove_pipelines
from quantwire_service.runtime.board import Board
from quantwire_service.runtime.keys import Keys
from quantwire_service.runtime.metrics import Metrics
from quantwire_service.settings import Settings
from tests.server.test_limits import read_reply
from tests.support.backends import make_backend
from tests.support.bodies import http_head
from tests.support.load import survives
from tests.support.server import environment, free_port, running_server, wait_until, write_pipelines

X = np.float32([1, 2])


def scaling(**factors):
    entry = "{}: {{input: {{dtype: float32, shape: [-1]}}, steps: [{{op: scale, scale: {}}}]}}\n"
    return "".join(entry.format(*each) for each in factors.items())


class ThroughAPipeline:
    """For `survives`: each call goes through a pipeline that is being reloaded, and must get one version whole."""

    def __init__(self, client):
        self._client = client

    def scale(self, x, scale, bias):
        y = self._client.run("kept", x)["y"]
        assert np.array_equal(y, x * y[1]) and y[1] in (2, 3, 4, 5)
        return x * scale + bias


@pytest.mark.parametrize("workers", [1, 2])
def test_a_reload_under_load(tmp_path, workers):
    pipelines, keys = write_pipelines(tmp_path, scaling(kept=2, gone=1)), tmp_path / "keys"
    keys.write_text("ann ann-key\nbob bob-key\n")

    def answers(op, key="ann-key"):
        """From each worker, since a new connection goes to the one that has fewest."""
        clients = [Client(server.url, api_key=key, retries=0) for _ in range(6)]
        return {client.run(op, X)["y"][0] for client in clients}

    def change():
        for factor in (3, 4, 5):
            pipelines.write_text(scaling(kept=factor, new=7))
            keys.write_text("ann ann-key\ncy cy-key\n")
            assert server.reload() == "reloaded, with 2 pipelines and 2 keys"
            assert answers("kept") == {factor}

    with (
        running_server("--pipelines", pipelines, "--api-key-file", keys, "--workers", workers) as server,
        server.connect() as early,
    ):
        server.http.headers["Authorization"] = "Bearer ann-key"
        early.sendall(http_head("/v1/ops/gone", 10, {"Authorization": "Bearer bob-key"}) + b'{"x"')
        wait_until(lambda: server.metric('quantwire_calls_total{caller="bob",op="gone"}'))
        survives(ThroughAPipeline(Client(server.url, api_key="ann-key", retries=0)), change)
        early.sendall(b": [1]}")
        assert read_reply(early)[0] == 200 and not server.metric("quantwire_errors_total")

        assert answers("new", "cy-key") == {7} and server.metric('quantwire_calls_total{caller="cy",op="new"}') == 6
        with pytest.raises(AuthError):
            answers("kept", "bob-key")
        with pytest.raises(NotFoundError):
            answers("gone")
        for path in ("/v1/ops", "/openapi.json", "/v2/models/new"):
            assert "new" in (text := server.http.get(path).text) and "gone" not in text
        assert "ops/kept" not in server.http.get("/openapi.json", headers={"Authorization": ""}).text

        for text, key_text, message in [
            ("kept: [", "ann other", "cannot read the pipelines file"),
            ("\n", "a b", "the pipelines file is empty"),
            (scaling(kept=6), "", "holds no key"),
            (scaling(kept=6), "lone-secret", "line 1"),
            (
                "kept: {input: {dtype: float32, shape: [1]}, steps: [{op: scale, scale: 0}, {op: dequantize}]}",
                "a b",
                "step 1",
            ),
            # Only running this one shows that it makes NaN.
            (
                scaling(kept=3e38)[:-3]
                + ", {op: scale, scale: 3e38}, {op: scale, scale: 0}, {op: quantize_linear, scale: 1}]}",
                "a b",
                "NaN",
            ),
        ]:
            pipelines.write_text(text)
            keys.write_text(key_text)
            assert message in server.reload() and answers("kept") == {5}
        assert server.metric("quantwire_reload_failed") == 1
        if workers > 1:  # A replacement has what its fellows have, whatever the files now hold.
            for child in psutil.Process(server.process.pid).children():
                if "spawn_main" in " ".join(child.cmdline()):
                    child.kill()
            assert Client(server.url, api_key="cy-key", retries=50).run("kept", X)["y"][0] == 5
        assert "op='gone' status=404 code=not_found caller=ann" in server.log
        assert not [key for key in ("ann-key", "lone-secret") if key in server.log + server.http.get("/metrics").text]


def test_sighup_while_it_warms_up():
    with running_server(wait=False) as server:
        wait_until(lambda: "listening" in server.log)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.is_ready() and "reloaded" in server.log, 300)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_replaced_pipelines_give_their_memory_back_without_a_collection(tmp_path, backend):
    engine = Engine(make_backend(backend), load_pipelines(write_pipelines(tmp_path)))
    prove_pipelines(engine)
    gc.collect()  # As the server does once it is warm, before it freezes what is left.
    data = weakref.ref(next(iter(engine.pipelines["embed_int8"].tensors.values())).data)
    engine = engine.with_pipelines({})
    assert data() is None and not getattr(engine.backend, "_resident", None)


@pytest.mark.parametrize(
    "content",
    ["ann k1\nbob k2\nann k3", "\ufeff# Keys\r\n\r\n  ann\tk1  \r\nbob   k2 # until May\r\nann k3\r\nann k1\r\n"],
)
def test_a_key_file_as_people_write_it(tmp_path, content):
    (path := tmp_path / "keys").write_bytes(content.encode())
    keys = Keys(Settings(api_key_file=path, api_key="k4"))
    assert [keys.find(b"Bearer k%d" % each).name for each in (1, 2, 3, 4)] == ["ann", "bob", "ann", ""]
    assert [keys.find(each) for each in (b"Bearer ann", b"k1", b"Bearer ", b"")] == [None] * 4


@pytest.mark.parametrize(
    "content",
    [b"# none", b"ann s3cret more", b"ann #s3cret", b'a"b s3cret', b"a s3cret\nb s3cret", "a s3cret".encode("utf-16")],
)
def test_a_faulty_key_file_is_refused_and_not_quoted(tmp_path, content):
    (path := tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartError, match="keys") as refusal:
        Keys(Settings(api_key_file=path))
    assert "s3cret" not in str(refusal.value)


def test_more_callers_than_rows_are_still_counted():
    board = Board()
    metrics = Metrics(board, 0, 1)
    for number in range(5000):
        metrics.row("scale", f"caller-{number}").count_call()
    assert metrics.calls == Metrics(board, 0, 1).calls == 5000 and b'calls_total{op="(other)"}' in metrics.render(
        [], []
    )


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stall-timeout soon", "--stall-timeout"),
        ("--pipelines faulty", "cannot read the pipelines file"),
        ("--pipelines zero", "scale holds 0"),
        ("--api-key-file absent", "cannot read the key file"),
        ("--ssl-certfile faulty", "cannot serve TLS"),
        ("--port {}", "Address already in use"),
    ],
)
def test_a_mistake_shows_before_anything_slow_is_imported(tmp_path, flags, message, workers):
    (tmp_path / "faulty").write_text("a: [")
    step = {"op": "quantize_linear", "scale": [0, 1]}
    (tmp_path / "zero").write_text(json.dumps({"p": {"input": {"dtype": "float32", "shape": [2]}, "steps": [step]}}))
    command = [sys.executable, "-X", "importtime", "-m", "quantwire_service.commands.main", "--workers", workers]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command += flags.format(taken.getsockname()[1]).split()
        variables = environment(QUANTWIRE_PORT=str(free_port()))
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
    assert "pydantic" in imported and not imported & {"torch", "numba", "fastapi", "pyarrow"}
