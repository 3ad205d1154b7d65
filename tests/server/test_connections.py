"""HTTP as other clients speak it, and calls that are long or abandoned."""

import http.client
import json
import subprocess
import urllib.error
import urllib.request

import numpy as np
import pytest

from tests.support.bodies import BINARY, binary_body, framed, http_head, unframed
from tests.support.server import wait_until
from tests.support.strategies import values

MIB = 1 << 20
OFFER = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply, reply.read()


@pytest.mark.parametrize("size", [3, MIB])
def test_an_offer_of_http_2_is_ignored(server, size):
    x = values("float32", size)
    body = binary_body(x, scale=2)
    with server.connect() as connection:
        for _ in range(2):
            connection.sendall(http_head("/v1/ops/scale", len(body), BINARY | OFFER) + body)
            assert unframed(read_reply(connection)[1])[1] == (x * 2).tobytes()
    assert server.http.post("/v1/ops/scale", content=iter([body]), headers=BINARY | OFFER).status_code == 200
    assert server.http.get("/healthz", headers=OFFER).status_code == 200


def test_curl_with_http_2(server):
    printed = subprocess.check_output(["curl", "-s", "--http2", f"{server.url}/v1/ops/scale", "-d", '{"x": [1]}'])
    assert json.loads(printed)["y"]["values"] == [1]


def test_a_refusal_reaches_a_caller_that_sends_all_first_and_then_closes(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{server.url}/v1/ops/nothing", bytes(64 * MIB)
        )
    assert refusal.value.code == 404 and b"unknown op" in refusal.value.read()


def test_a_refused_expect_ends_the_connection_and_a_granted_one_keeps_it(server):
    expect, body = BINARY | {"Expect": "100-continue"}, binary_body(np.float32([1]))
    with server.connect() as connection:
        connection.sendall(http_head("/v1/ops/scale", len(body), expect))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert not read_reply(connection)[0].will_close
        connection.sendall(http_head("/v1/ops/nothing", len(body), expect))
        reply, _ = read_reply(connection)
        assert reply.status == 404 and reply.will_close and connection.recv(1) == b""


@pytest.mark.parametrize("rows", [[2], [], [3, 1]])
def test_tensors_that_are_given_for_each_row_must_have_as_many(server, rows):
    scale = {"shape": rows, "values": [1] * int(np.prod(rows))}
    reply = server.http.post(
        "/v1/ops/quantize_linear", json={"x": [[1]] * 3, "scale": scale, "per_row": ["x", "scale"]}
    )
    assert reply.status_code == (200 if rows[:1] == [3] else 422)


def test_large_replies_as_values(server):
    for shape in [(3, 2, 9000), (9000, 3)]:
        x = values("int8", shape)
        reply = server.http.post("/v1/ops/scale", json={"x": {"dtype": "int8", "values": x.tolist()}})
        assert reply.json()["y"]["values"] == x.tolist()


def test_a_long_call_holds_up_no_other_and_stops_when_its_caller_has_gone(server, qw):
    x = {"dtype": "float64", "shape": [MIB // 64], "offset": 0}
    body = framed({"x": x, "batch": [{}] * 4096, "steps": [{"op": "layer_norm"}] * 32}, bytes(MIB // 8))
    abandoned = server.metric('quantwire_errors_total{code="hung_up",op="chain"')
    with server.connect() as connection:
        connection.sendall(http_head("/v1/ops/chain", len(body)) + body)
        wait_until(lambda: server.metric("quantwire_inflight_bytes") > 512 * MIB)
        assert (qw.scale(np.zeros(4 * MIB, np.float32), bias=1) == 1).all()
        assert server.metric("quantwire_inflight_bytes") > 512 * MIB
    wait_until(lambda: server.metric("quantwire_inflight_bytes") == 0, 5)
    assert server.metric('quantwire_errors_total{code="hung_up",op="chain"') == abandoned + 1


def test_a_length_with_leading_zeros(server):
    body = binary_body(np.float32([1]))
    with server.connect() as connection:
        connection.sendall(http_head("/v1/ops/scale", f"{len(body):05000}") + body)
        assert read_reply(connection)[0].status == 200
