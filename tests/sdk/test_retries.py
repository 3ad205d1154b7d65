"""The SDK against a scripted peer on a real socket."""

import asyncio
import gzip
import http.client
import os
import pickle
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from quantwire import ArgumentError, AsyncClient, Client, QuantwireError, TransportError, UnavailableError
from quantwire.transports.messages import Incoming, Outgoing
from tests.support.bodies import framed
from tests.support.certificates import write_certificate
from tests.support.server import free_port

BODY = framed({"y": {"dtype": "float32", "shape": [2], "offset": 0}}, np.float32([7, 8]).tobytes())


def reply(status, body):
    return b"HTTP/1.1 %d X\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


OK, FULL, BAD = reply(200, BODY), reply(503, b'{"error": "full"}'), reply(422, b'{"error": "no"}')
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (
    BODY[:5],
    len(BODY) - 5,
    BODY[5:],
)


def read_request(file):
    line, headers = file.readline(), http.client.parse_headers(file)
    return line + headers.as_bytes() + file.read(int(headers["content-length"])) if line else None


@contextmanager
def scripted(*replies):
    """Answers one connection with each reply; None stays silent. Yields its URL and the requests seen."""
    seen = []

    def serve():
        with suppress(OSError):
            for each in replies:
                with listener.accept()[0] as connection, connection.makefile("rb") as file:
                    seen.append(read_request(file))
                    connection.recv(1) if each is None else connection.sendall(each)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", seen


@pytest.fixture(params=["sync", "async"])
def scale(request):
    async def awaited(url, x, **options):
        async with AsyncClient(url, **options) as client:
            return await client.scale(x, out=x)

    def call(url, **options):
        x = np.float32([1, 2])
        return (
            Client(url, **options).scale(x, out=x)
            if request.param == "sync"
            else asyncio.run(awaited(url, x, **options))
        )

    return call


@pytest.mark.parametrize(
    "failure",
    [FULL, b"", OK[:-2], CHUNKED[:-9], reply(502, b"<html>"), reply(502, b'{"error": "no upstream"}')],
    ids=["503", "closed", "cut off", "chunks cut off", "gateway", "gateway's JSON"],
)
def test_the_same_bytes_are_sent_again(scale, failure):
    with scripted(failure, failure, OK) as (url, seen):
        assert scale(url).tolist() == [7, 8]
    assert len(seen) == 3 and len(set(seen)) == 1


GATEWAY_REPLIES = {
    "chunked": CHUNKED,
    "until closed": b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    "continue": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK,
    "gzip": reply(200, gzip.compress(BODY)).replace(b"Connection", b"Content-Encoding: gzip\r\nConnection"),
}


@pytest.mark.parametrize("name", GATEWAY_REPLIES)
def test_replies_as_gateways_send_them(scale, name):
    with scripted(GATEWAY_REPLIES[name]) as (url, _):
        assert scale(url, retries=0, timeout=float("inf")).tolist() == [7, 8]


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (reply(200, b"<html>Welcome</html>"), "HTTP 200.*Welcome"),
        (reply(404, b"<html>Not here</html>"), "HTTP 404.*Not here"),
        (reply(501, b"Unsupported method"), "HTTP 501"),
        (
            reply(308, b"").replace(b"Connection", b"Location: https://there/\r\nConnection"),
            "redirects to 'https://there/'",
        ),
    ],
)
def test_a_strangers_answer_names_the_address_and_is_final(scale, answer, said):
    with scripted(answer, OK) as (url, _), pytest.raises(QuantwireError, match=f"{url} answered.*{said}") as raised:
        scale(url)
    assert raised.value.request_id is None


def test_headers_go_out_and_the_request_id_comes_back(server):
    with pytest.raises(ArgumentError) as raised:
        Client(server.url, headers={"X-Request-Id": "trace-9"}).scale([1], scael=2)
    assert raised.value.request_id == pickle.loads(pickle.dumps(raised.value)).request_id == "trace-9"
    with pytest.raises(ArgumentError, match="does not allow"):
        Client(headers={"A": "b\r\nC: d"})


@pytest.fixture
def proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.mark.parametrize(("variable", "scheme"), [("HTTP_PROXY", "http"), ("ALL_PROXY", "socks5")])
def test_loopback_is_never_proxied_and_a_proxys_failure_names_it(scale, proxy_variables, variable, scheme):
    proxy = f"127.0.0.1:{free_port()}"
    proxy_variables(variable, f"{scheme}://me:hunter2@{proxy}")
    with scripted(OK, OK) as (url, _):
        assert scale(url).tolist() == scale(url.replace("127.0.0.1", "a:b@localhost")).tolist() == [7, 8]
    with pytest.raises(TransportError, match=f"through the proxy {proxy}") as raised:
        scale("http://quantwire.invalid", retries=0)
    assert "hunter2" not in str(raised.value)


def test_other_hosts_go_through_the_proxy(scale, proxy_variables):
    with scripted(OK) as (url, seen):
        proxy_variables("HTTP_PROXY", url)
        assert scale("http://quantwire.invalid").tolist() == [7, 8]
    assert seen[0].startswith(b"POST http://quantwire.invalid/v1/ops/scale")


@pytest.fixture
def secure(tmp_path):
    """A TLS peer that keeps connections alive. Gives its URL, its certificate and the connections that it got."""
    files, connections = write_certificate(tmp_path), []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*files)

    def handle(plain, *_):
        connections.append(plain)
        with (
            suppress(OSError),
            context.wrap_socket(plain, server_side=True) as connection,
            connection.makefile("rb") as file,
        ):
            while read_request(file):
                connection.sendall(OK.replace(b"Connection: close\r\n", b""))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as peer:
        peer.daemon_threads, peer.block_on_close = True, False
        threading.Thread(target=peer.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{peer.server_address[1]}", files[0], connections
        peer.shutdown()


def test_an_untrusted_certificate_is_named_and_not_tried_again(scale, secure):
    url, certificate, connections = secure
    with pytest.raises(TransportError, match=f"{url}.*certificate verify failed"):
        scale(url)
    assert len(connections) == 1 and scale(url, verify=certificate).tolist() == [7, 8]


def test_one_async_client_serves_one_event_loop_after_another(secure):
    client = AsyncClient(secure[0], verify=secure[1], retries=0)
    assert [asyncio.run(client.scale([1, 2])).tolist() for _ in range(2)] == [[7, 8]] * 2


def test_an_interrupt_while_an_array_is_converted_stays_one():
    class Interrupted:
        def __array__(self, *_, **__):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Client().scale(Interrupted())


def test_refusals_are_final_and_retries_are_counted(scale):
    with scripted(BAD, FULL, FULL, OK) as (url, seen):
        with pytest.raises(ArgumentError, match="no"):
            scale(url)
        with pytest.raises(UnavailableError, match="full"):
            scale(url, retries=1)
    assert len(seen) == 3


def test_a_socket_that_was_closed_while_idle_costs_no_retry():
    kept_alive, x = OK.replace(b"Connection: close\r\n", b""), np.float32([1, 2])

    async def twice(url):
        async with AsyncClient(url, retries=0) as client:
            return [(await client.scale(x)).tolist() for _ in range(2)]

    with scripted(*[kept_alive] * 4) as (url, _), Client(url, retries=0) as client:
        assert [client.scale(x).tolist() for _ in range(2)] == asyncio.run(twice(url)) == [[7, 8]] * 2


def test_silence_and_absence(scale):
    with scripted(None, OK) as (url, _), pytest.raises(TransportError, match="timed out"):
        scale(url, timeout=0.2)
    with pytest.raises(TransportError, match="refused"):
        scale(f"http://127.0.0.1:{free_port()}", retries=0)


def pauses(timeout, retry_after):
    flow, found = Client(timeout=timeout).transport.offered(), []
    step = next(flow)
    with pytest.raises(UnavailableError):
        while True:
            if not isinstance(step, Outgoing):
                found.append(step)
            step = flow.send(Incoming(503, {b"retry-after": retry_after}, np.frombuffer(b'{"error": ""}', np.uint8)))
    return found


def test_pauses_grow_with_jitter_and_stay_inside_the_timeout():
    first = pauses(60, b"")
    assert len(first) == 5 and first == sorted(first) and first != pauses(60, b"")
    assert min(pauses(60, b"2")) > 2
    assert pauses(1, b"2") == []
