"""HTTPS, through the SDK and through bare sockets."""

import asyncio
import contextlib
import socket
import ssl
import time

import numpy as np
import psutil
import pytest

from quantwire import AsyncClient, AuthError, Client, StartError, TransportError
from quantwire_service.runtime.tls import read_certificate
from quantwire_service.settings import Settings
from tests.server.test_limits import read_reply
from tests.support.bodies import BINARY, binary_body, http_head
from tests.support.certificates import tls_flags, write_certificate
from tests.support.server import UNVERIFIED, running_server, status_of, wait_until
from tests.support.strategies import values

LARGE = values("float32", (2048, 4096))
KEYED = BINARY | {"Authorization": "Bearer key"}


@pytest.fixture(scope="module", params=[1, 2], ids="{} workers".format)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    files = write_certificate(folder)
    flags = "--uds", folder / "socket", "--api-key", "key", "--stall-timeout", 1, "--workers", request.param
    with running_server(*tls_flags(files), *flags) as running:
        running.folder, running.certificate = folder, files[0]
        running.http.headers["Authorization"] = "Bearer key"
        yield running


def connect(server):
    plain = socket.socket()
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    plain.connect(("127.0.0.1", server.port))
    return UNVERIFIED.wrap_socket(plain)


def test_calls_of_each_size_on_each_client(server):
    settings = {"api_key": "key", "verify": server.certificate, "retries": 0}
    qw, later = Client(server.url, **settings), AsyncClient(server.url, **settings)
    for x in (LARGE[:1, :3], LARGE[:1], LARGE[:4], LARGE[:17, :1001], LARGE, LARGE[:2]):
        assert np.array_equal(qw.scale(x, 2), x * 2) and np.array_equal(asyncio.run(later.scale(x, 3)), x * 3)
    assert len(qw.batch("scale", [{"x": LARGE[:size, :size]} for size in range(1, 200)])) == 199
    assert np.array_equal(Client(f"unix://{server.folder}/socket", api_key="key").scale(LARGE[:9], 2), LARGE[:9] * 2)


def test_refusals_arrive(server):
    with pytest.raises(AuthError):
        Client(server.url, verify=server.certificate, retries=0).scale(LARGE)
    with pytest.raises(TransportError, match="certificate verify failed"):
        Client(server.url).ops()
    with connect(server) as connection:
        connection.sendall(http_head("/v1/ops/scale", 1000, {"Connection": "close"}))
        assert read_reply(connection)[0] == 401
    assert status_of(server.port, "/readyz") is None and "Traceback" not in server.log


def test_a_stalled_reader_is_cut_off_and_a_slow_one_is_not(server):
    body = binary_body(LARGE)
    with connect(server) as stalled:
        stalled.sendall(http_head("/v1/ops/scale", len(body), KEYED) + body)
        assert stalled.recv(12) == b"HTTP/1.1 200"
        time.sleep(0.2)
        assert server.fresh_metric("quantwire_inflight_bytes") > LARGE.nbytes
        wait_until(lambda: not server.fresh_metric("quantwire_inflight_bytes"))
    with connect(server) as slow, slow.makefile("rb") as file:
        slow.sendall(http_head("/v1/ops/scale", len(body), KEYED) + body)
        for _ in range(LARGE.nbytes >> 20):
            assert len(file.read(1 << 20)) == 1 << 20
            time.sleep(0.06)


def test_a_handshake_that_never_comes_is_cut_off(server):
    with server.connect() as silent, contextlib.suppress(ConnectionResetError):
        assert silent.recv(1) == b""


def test_sighup_takes_a_new_certificate_unless_it_is_faulty(server):
    (old := server.folder / "old.pem").write_bytes(server.certificate.read_bytes())
    key = write_certificate(server.folder)[1]
    assert server.reload().startswith("reloaded")
    key.write_text("half of a key")
    assert "cannot serve TLS" in server.reload()
    assert [Client(server.url, api_key="key", verify=server.certificate).ops() for _ in range(4)]
    for child in psutil.Process(server.process.pid).children():  # Replacements must not read the faulty files.
        if "spawn_main" in " ".join(child.cmdline()):
            child.kill()
    assert Client(server.url, api_key="key", verify=server.certificate, retries=50, timeout=40).ops()
    with pytest.raises(TransportError, match="certificate verify failed"):
        Client(server.url, verify=old).ops()


def test_an_encrypted_key(tmp_path):
    files = dict(zip(("ssl_certfile", "ssl_keyfile"), write_certificate(tmp_path, "secret"), strict=True))
    assert isinstance(read_certificate(Settings(**files, ssl_keyfile_password="secret")).context(), ssl.SSLContext)
    with pytest.raises(StartError, match="--ssl-keyfile-password"):
        read_certificate(Settings(**files))


def test_a_drain_finishes_a_large_reply_and_waits_for_no_idle_caller(tmp_path):
    with running_server(*tls_flags(files := write_certificate(tmp_path))) as server, connect(server) as reader:
        idle, body = Client(server.url, verify=files[0]), binary_body(LARGE)
        idle.scale([1.0])
        reader.sendall(http_head("/v1/ops/scale", len(body)) + body)
        wait_until(lambda: server.metric("quantwire_inflight_bytes") > 2 * LARGE.nbytes)
        server.process.terminate()
        wait_until(lambda: not status_of(server.port, "/healthz", "https"))
        assert read_reply(reader)[1].endswith(LARGE[-1].tobytes())
        assert server.process.wait(60) == 0 and "timeout graceful shutdown" not in server.log
