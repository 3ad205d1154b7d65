"""The shipped nginx.conf, with loopback addresses and a name server of the test's own."""

import http.server
import socket
import socketserver
import struct
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from quantwire import Client
from tests.support.load import survives
from tests.support.server import ROOT, TOOLS, free_port, running_server, status_of, wait_until

pytestmark = pytest.mark.deploy


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def name_server(addresses):
    """Answers every question with one A record, from `addresses` as it is then."""

    def handle(request, client, _):
        query, connection = request
        question = query[12:]
        name = question[1 : 1 + question[0]].decode()
        head = query[:2] + struct.pack(">5H", 0x8180, 1, 1, 0, 0)
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(addresses[name])
        connection.sendto(head + question + record, client)

    return serving(socketserver.UDPServer(("127.0.0.1", 0), handle))


@contextmanager
def nginx(folder, addresses, ports):
    port, shipped = free_port(), (ROOT / "deploy" / "nginx.conf").read_text()
    with name_server(addresses) as name_port:
        changes = {f"{name}:8000": f"{name}:{each}" for name, each in zip(addresses, ports, strict=True)}
        changes |= {" 8080": f" 127.0.0.1:{port}", "127.0.0.11": f"127.0.0.1:{name_port}", "/tmp/": f"{folder}/"}
        for old, new in changes.items():
            assert old in shipped
            shipped = shipped.replace(old, new)
        (folder / "nginx.conf").write_text(shipped)
        with subprocess.Popen(
            [TOOLS / "nginx", "-e", "stderr", "-c", folder / "nginx.conf", "-g", "daemon off; user nobody nogroup;"]
        ) as run:
            try:
                wait_until(lambda: status_of(port, "/readyz") == 200)
                yield port
            finally:
                run.terminate()


def test_killing_one_of_two_servers_loses_no_call_and_it_may_return_at_a_new_address(tmp_path):
    flags, addresses = ("--device", "cpu", "--api-key", "key"), dict.fromkeys(("gpu0", "gpu1"), "127.0.0.1")
    with (
        running_server(*flags) as first,
        running_server(*flags) as second,
        nginx(tmp_path, addresses, (first.port, second.port)) as port,
    ):
        client = Client(f"http://127.0.0.1:{port}", api_key="key")
        assert (client.scale(np.zeros(20 << 20, np.float32), bias=1) == 1).all()

        def kill():
            for server in (first, second):
                server.http.headers["Authorization"] = "Bearer key"
                assert server.metric("quantwire_calls_total") > 0
            first.process.kill()

        survives(client, kill, calls_after=500)
        second.process.kill()
        addresses["gpu0"] = "127.0.0.2"
        with running_server(*flags, "--host", "127.0.0.2", port=first.port, wait=False):
            wait_until(lambda: status_of(port, "/readyz") == 200, 60)
            assert client.scale(np.float32([1]), 2).tolist() == [2]


def test_replicas_that_were_full_get_the_very_next_call(tmp_path):
    class Replica(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503 if self.path == "/full" else 200)
            self.end_headers()

    with (
        serving(http.server.HTTPServer(("127.0.0.1", 0), Replica)) as first,
        serving(http.server.HTTPServer(("127.0.0.1", 0), Replica)) as second,
        nginx(tmp_path, dict.fromkeys(("gpu0", "gpu1"), "127.0.0.1"), (first, second)) as port,
    ):
        assert [status_of(port, path) for path in ["/full"] * 6 + ["/readyz"]] == [503] * 6 + [200]
