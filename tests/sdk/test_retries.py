"""The SDK against a scripted peer on a real socket."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from quantwire import ArgumentError, AsyncClient, Client, TransportError, UnavailableError
from quantwire.session import Request, Response, Session
from tests.support.bodies import framed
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


@contextmanager
def scripted(*replies):
    """Answers one connection with each reply; None stays silent. Yields its URL and the requests seen."""
    seen = []

    def serve():
        with suppress(OSError):
            for each in replies:
                with listener.accept()[0] as connection:
                    seen.append(connection.recv(1 << 16))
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
    "failure", [FULL, b"", OK[:-2], reply(502, b"<html>")], ids=["503", "closed", "cut off", "proxy"]
)
def test_the_same_bytes_are_sent_again(scale, failure):
    with scripted(failure, failure, OK) as (url, seen):
        assert scale(url).tolist() == [7, 8]
    assert len(seen) == 3 and len(set(seen)) == 1


@pytest.mark.parametrize("answer", [CHUNKED, b"HTTP/1.0 200 OK\r\n\r\n" + BODY])
def test_replies_without_a_length(scale, answer):
    with scripted(answer) as (url, _):
        assert scale(url, retries=0).tolist() == [7, 8]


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
    flow, found = Session(timeout, 5, "binary").fetch("/"), []
    step = next(flow)
    with pytest.raises(UnavailableError):
        while True:
            if not isinstance(step, Request):
                found.append(step)
            step = flow.send(Response(503, np.frombuffer(b'{"error": ""}', np.uint8), retry_after))
    return found


def test_pauses_grow_with_jitter_and_stay_inside_the_timeout():
    first = pauses(60, None)
    assert len(first) == 5 and first == sorted(first) and first != pauses(60, None)
    assert min(pauses(60, "2")) > 2
    assert pauses(1, "2") == []
