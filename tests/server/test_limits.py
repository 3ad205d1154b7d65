"""Admission, stalls, keys, and callers kept apart, on a server with small limits."""

import gzip
import http.client
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

from quantwire import AuthError, Client, TooLargeError
from tests.support import oracle
from tests.support.bodies import (
    ARROW,
    BINARY,
    arrow_body,
    binary_body,
    fixed_lists,
    framed,
    http_head,
    inference_body,
    unframed,
)
from tests.support.server import running_server, wait_until
from tests.support.strategies import values

MIB = 1 << 20
KEY = {"Authorization": "Bearer old-key"}


@pytest.fixture(scope="module")
def small():
    flags = ("--max-body-bytes", "20MiB", "--max-inflight-bytes", 64 * MIB, "--stall-timeout", 3, "--device", "cpu")
    with running_server(*flags, QUANTWIRE_API_KEY="old-key, new-key") as server:
        server.http.headers.update(KEY)
        yield server


@pytest.fixture
def server(small):
    yield small
    wait_until(lambda: small.metric("quantwire_inflight_bytes") == 0)
    assert "Traceback" not in small.log and "-key" not in small.log.replace("--api-key", "")


@pytest.fixture
def qw(server):
    with Client(server.url, api_key="new-key", retries=20) as client:
        yield client


def read_reply(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


def test_only_health_and_the_api_description_go_without_a_key(server):
    def status(path, authorization, method="GET"):
        return server.http.request(method, path, headers={"Authorization": authorization}, json={"x": [1]}).status_code

    for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/openapi.json", "/docs"):
        assert status(path, "") == 200
    for path in ("/metrics", "/v1/ops", "/v2", "/v2/models/scale/ready", "/nowhere"):
        assert status(path, "") == 401
    for path in ("/v1/ops/scale", "/v1/ops/nothing", "/v2/models/scale/infer", "/v2/repository/index"):
        assert {status(path, wrong, "POST") for wrong in ("", "Bearer", "Bearer old-ke", "Basic old-key")} == {401}
    assert status("/v1/ops/scale", "bearer new-key", "POST") == 200
    with pytest.raises(AuthError):
        Client(server.url).ops()


def overlapping_views():
    starts, sizes = pa.array(np.zeros(50_000, np.int32)), pa.array(np.full(50_000, 50_000, np.int32))
    return pa.table({"x": pa.ListViewArray.from_arrays(starts, sizes, pa.array(np.ones(50_000, np.float32)))})


def zero_width_rows():
    rows = pa.Array.from_buffers(pa.list_(pa.float32(), 0), 2**31 - 1, [None], children=[pa.array([], pa.float32())])
    return pa.table({"x": rows})


ZEROS = np.zeros((256, 1 << 17), np.float32)
ONE = {"dtype": "float32", "shape": [MIB // 4], "offset": 0}
TOO_LARGE = {
    "a long body": lambda: (bytes(21 * MIB), BINARY),
    "a chunked body": lambda: (iter([bytes(MIB)] * 21), BINARY),
    "gzip": lambda: (gzip.compress(binary_body(ZEROS), 1), BINARY | {"Content-Encoding": "gzip"}),
    "a zstd stream": lambda: (arrow_body(pa.table({"x": fixed_lists(ZEROS)}), compression="zstd"), ARROW),
    "an lz4 file": lambda: (arrow_body(pa.table({"x": fixed_lists(ZEROS)}), pa.ipc.new_file, "lz4"), ARROW),
    "a dictionary": lambda: (
        arrow_body(pa.table({"x": [1.0], "y": pa.DictionaryArray.from_arrays([0], ZEROS.ravel())}), compression="zstd"),
        ARROW,
    ),
    "overlapping views": lambda: (arrow_body(overlapping_views()), ARROW),
    "zero-width rows": lambda: (arrow_body(zero_width_rows()), ARROW),
    "a wide output": lambda: (binary_body(np.zeros(10 * MIB, np.int8), out_dtype="float64"), BINARY),
    "one tensor many times": lambda: (framed({"batch": [{"x": ONE}] * 100}, bytes(MIB)), BINARY),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_can_never_fit_gets_413_without_taking_the_memory(server, name):
    content, headers = TOO_LARGE[name]()
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    reply = server.http.post("/v1/ops/scale", content=content, headers=headers)
    assert reply.status_code == 413 and "--max-" in reply.json()["error"]
    assert process.memory_info().rss - before < 48 * MIB


def test_a_reply_is_charged_for_as_text(server):
    content, headers = inference_body(np.zeros(2 * MIB, np.int8), "INT8", binary_data_output=False)
    reply = server.http.post("/v2/models/scale/infer", content=content, headers=headers)
    assert reply.status_code == 413 and "--max-inflight-bytes" in reply.json()["error"]


def test_chunked_and_compressed_bodies_within_the_limits(server):
    x = values("float32", MIB)
    body = binary_body(x, scale=2)
    pieces = (body[start : start + 70_001] for start in range(0, len(body), 70_001))
    for content, headers in ((pieces, BINARY), (gzip.compress(body, 1), BINARY | {"Content-Encoding": "gzip"})):
        assert (
            unframed(server.http.post("/v1/ops/scale", content=content, headers=headers).content)[1]
            == (x * 2).tobytes()
        )


def test_the_sdk_splits_arrays_and_tables_to_fit(qw):
    x, scales = values("float32", (6001, 1024)), values("float32", 6001)
    with pytest.raises(TooLargeError):
        qw.dynamic_quantize(x, per_tensor=True)
    oracle.assert_same_bits(qw.per_channel_scale(x, scales, axis=0), x * scales[:, None])
    blocks = {"dtype": "uint4", "block_size": [7, 128]}
    for name, found in qw.run("dynamic_quantize", x, **blocks).items():
        oracle.assert_same_bits(found, Client.local("cpu").run("dynamic_quantize", x, **blocks)[name])
    assert qw.table("scale", pa.table({"x": fixed_lists(x)}), scale=2)["x"].combine_chunks().equals(fixed_lists(x * 2))


def test_a_full_server_says_503_and_cuts_off_stalled_uploads(server):
    with ExitStack() as stack:
        stalled = [stack.enter_context(server.connect()) for _ in range(2)]
        for connection in stalled:
            connection.sendall(http_head("/v1/ops/scale", 15 * MIB, BINARY | KEY) + b"a")
        wait_until(lambda: server.metric("quantwire_inflight_bytes") > 60 * MIB)
        reply = server.http.post("/v1/ops/scale", content=binary_body(ZEROS[:8]), headers=BINARY)
        assert (reply.status_code, reply.headers["retry-after"], reply.json()["code"]) == (503, "1", "unavailable")
        assert [connection.recv(1) for connection in stalled] == [b"", b""]


def test_a_waiting_caller_gets_the_share_of_one_that_hangs_up(server):
    with server.connect() as first, server.connect() as second, ThreadPoolExecutor() as pool:
        for connection in (first, second):
            connection.sendall(http_head("/v1/ops/scale", 15 * MIB, BINARY | KEY))
        wait_until(lambda: server.metric("quantwire_inflight_bytes") > 60 * MIB)
        waiting = pool.submit(Client(server.url, api_key="new-key", retries=0).scale, ZEROS[:8], bias=1)
        wait_until(lambda: server.metric("quantwire_waiting_calls"))
        first.close()
        assert (waiting.result() == 1).all()


def slow_reader(server, x):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.connect(("127.0.0.1", server.port))
    body = binary_body(x, scale=2)
    connection.sendall(http_head("/v1/ops/scale", len(body), BINARY | KEY) + body)
    connection.recv(1, socket.MSG_PEEK)
    return connection


def test_a_slow_reader_gets_its_own_bytes_while_others_are_served(server, qw):
    x = values("float32", 4 * MIB)
    with slow_reader(server, x) as connection:
        for fill in range(8):
            assert (qw.scale(np.zeros(3 * MIB, np.float32), bias=fill) == fill).all()
        assert server.metric("quantwire_inflight_bytes") > 16 * MIB
        assert unframed(read_reply(connection)[1])[1] == (x * 2).tobytes()


def test_stalled_readers_and_endless_headers_are_cut_off(server):
    with (
        slow_reader(server, values("float32", 4 * MIB)) as reader,
        server.connect() as dribbler,
        server.connect() as flood,
    ):
        with pytest.raises(ConnectionError):
            flood.sendall(b"GET /healthz HTTP/1.1\r\nA: " + b"a" * 64 * MIB)
        dribbler.sendall(b"GET /healthz HTTP/1.1\r\nA: ")
        with pytest.raises(ConnectionError):
            for _ in range(200):
                dribbler.sendall(b"a")
                time.sleep(0.1)
        wait_until(lambda: server.metric("quantwire_inflight_bytes") == 0)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            read_reply(reader)


def test_64_callers_each_get_their_own_answer(server, qw):
    def caller(number):
        chance, answered = random.Random(number), 0
        for turn in range(8):
            x = values(chance.choice(oracle.FLOATS), (chance.choice([1, 9, 200]), 50 * number + 1), 8 * number + turn)
            arguments = {"scale": number + 0.5, "bias": turn}
            expected = oracle.run("scale", x, **arguments)["y"]
            body = binary_body(x, **arguments)
            manner = chance.choice(["sdk", "sdk", "slow", "hang up", "garbage"])
            if manner == "sdk":
                assert qw.scale(x, **arguments).tobytes() == expected.tobytes()
                answered += 1
                continue
            with server.connect() as connection:
                if manner == "garbage":
                    body = chance.randbytes(len(body))
                connection.sendall(http_head("/v1/ops/scale", len(body), BINARY | KEY) + body[: len(body) // 2])
                if manner == "hang up":
                    continue
                time.sleep(0.05)
                connection.sendall(body[len(body) // 2 :])
                status, reply = read_reply(connection)
                assert status in (503, 400 if manner == "garbage" else 200)
                assert status != 200 or unframed(reply)[1] == expected.tobytes()
        return answered

    with ThreadPoolExecutor(64) as pool:
        assert sum(pool.map(caller, range(64))) > 150


def test_metrics_count_calls_under_fixed_labels(server, qw):
    series = ["quantwire_calls_total", "quantwire_compute_seconds_count", "quantwire_queue_seconds_count"]
    before = [server.metric(f'{name}{{op="rms_norm"') for name in series]
    qw.rms_norm(np.ones(1000, np.float32))
    assert [server.metric(f'{name}{{op="rms_norm"') for name in series] == [count + 1 for count in before]
    assert server.metric('quantwire_sent_bytes_total{op="rms_norm"') > 4000
    server.http.post("/v1/ops/made%0Aup")
    assert server.metric('quantwire_errors_total{code="not_found",op="(unknown)"}') >= 1
    assert server.metric('quantwire_backend{backend="cpu"') == 1
    assert "made" not in server.http.get("/metrics").text and "made\nup" not in server.log


def test_the_request_id_is_returned_and_logged(server):
    reply = server.http.post("/v1/ops/scale", content=b"{", headers={"X-Request-Id": "trace-7"})
    assert reply.headers["x-request-id"] == "trace-7" and "id=trace-7 op='scale' status=400" in server.log
    made = {server.http.get("/healthz", headers={"X-Request-Id": "a b"}).headers["x-request-id"] for _ in range(2)}
    assert len(made) == 2 and "a b" not in made


def test_unaligned_operands_are_not_all_copied_at_once(server):
    placed = {"dtype": "float64", "shape": [MIB // 2], "offset": 1}
    steps = [{"op": "per_channel_scale", "scales": placed}] * 32
    status = Path(f"/proc/{server.process.pid}/status")
    status.with_name("clear_refs").write_text("5")  # Resets the peak.
    before = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    body = framed({"x": placed, "steps": steps}, b"." + np.ones(MIB // 2).tobytes())
    assert server.http.post("/v1/ops/chain", content=body, headers=BINARY).status_code == 200
    assert int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) - before < 64 * 1024


def test_pipelined_calls_are_answered_in_order_and_their_depth_is_bounded(server):
    xs = [values("float32", 100_000 if seed % 20 == 0 else 1000, seed) for seed in range(100)]
    requests = b"".join(http_head("/v1/ops/scale", len(body), BINARY | KEY) + body for body in map(binary_body, xs))
    with server.connect() as connection, ThreadPoolExecutor() as pool, connection.makefile("rb") as replies:
        pool.submit(connection.sendall, requests)
        for x in xs:
            assert b" 200 " in replies.readline()
            assert unframed(replies.read(int(http.client.parse_headers(replies)["content-length"])))[1] == x.tobytes()
    with server.connect() as connection, pytest.raises(ConnectionError):
        for _ in range(100):
            connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n" * 10_000)


def test_a_trickle_is_cut_off_while_steady_slow_callers_are_not(server):
    x = values("float32", 2 * MIB)
    with server.connect() as trickle, server.connect() as chunked, slow_reader(server, x) as reader:
        trickle.sendall(http_head("/v1/ops/scale", 4 * MIB, BINARY | KEY))
        head = b"POST /v1/ops/scale HTTP/1.1\r\nAuthorization: Bearer old-key\r\nTransfer-Encoding: chunked\r\n\r\n"
        chunked.sendall(head + b'a\r\n{"x": [1]}\r\n')
        time.sleep(0.1)
        chunked.sendall(b"0\r\n\r\n")
        assert read_reply(chunked)[0] == 200
        reply, read = http.client.HTTPResponse(reader), b""
        reply.begin()
        with pytest.raises(ConnectionError):
            for _ in range(200):
                trickle.sendall(b"a")
                read += reply.read(16 << 10)
                time.sleep(0.1)
        time.sleep(1)
        assert unframed(read + reply.read())[1] == (x * 2).tobytes()
        chunked.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert read_reply(chunked)[0] == 200


def test_small_calls_have_room_however_full_the_server_is(server):
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(server.connect()).sendall(
                http_head("/v1/ops/scale", 16 * MIB - 8192, BINARY | KEY) + b"a"
            )
        wait_until(lambda: server.metric("quantwire_waiting_calls") == 3)
        assert server.metric("quantwire_inflight_bytes") == 64 * MIB
        for _ in range(8):  # These would fill the reserve exactly.
            stack.enter_context(server.connect()).sendall(http_head("/v1/ops/scale", MIB // 4 - 8192, BINARY | KEY))
        wait_until(lambda: server.metric("quantwire_waiting_calls") == 7)
        assert server.http.post("/v1/ops/scale", json={"x": [1]}).status_code == 200
        assert server.metric("quantwire_waiting_calls") == 7


def test_lists_without_values_are_charged_for(server):
    x = {"shape": [1_200_000, 1, 1, 1, 1, 1, 1, 0], "values": []}
    assert server.http.post("/v1/ops/dynamic_quantize", json={"x": x}).status_code == 413


def test_no_argument_is_long_enough_to_weigh_on_the_plans(server):
    reply = server.http.post("/v1/ops/quantize_linear", json={"x": [1], "scale": 1, "block_size": [1] * 9})
    assert reply.status_code == 422 and "up to 8" in reply.text


def test_a_chunked_trickle_is_cut_off(server):
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(
            b"POST /v1/ops/scale HTTP/1.1\r\nAuthorization: Bearer old-key\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        for _ in range(100):
            connection.sendall(b"1\r\n \r\n")
            time.sleep(0.1)
