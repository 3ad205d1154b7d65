"""The shared-memory extension, through NVIDIA's own client."""

import os
import secrets
import sys

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, shared_memory

from quantwire_protocol.segments import FOLDER
from tests.support.bodies import BINARY, framed
from tests.support.server import running_server, wait_until
from tests.support.strategies import values

X = values("float32", (3, 100))
KEY = {"Authorization": "Bearer one"}
QUICK_TO_DROP = (
    sys.executable,
    "-c",
    "import quantwire_service.runtime.regions as r; r.ORPHAN_SECONDS = 2; "
    "from quantwire_service.commands.main import main; main()",
)


@pytest.fixture(scope="module")
def sharing():
    with running_server("--shared-memory", "--api-key", "one,two", command=QUICK_TO_DROP) as server:
        server.http.headers.update(KEY)
        yield server
        assert "Traceback" not in server.log


class Segment:
    """8192 bytes of 0xEE, of which the region `r` is those from 5000 to 8000."""

    def __init__(self, server):
        self.client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
        self.key = f"/test-{secrets.token_hex(8)}"
        self.path = FOLDER / self.key[1:]
        self.handle = shared_memory.create_shared_memory_region("r", self.key, 8192)
        shared_memory.set_shared_memory_region(self.handle, [np.full(8192, 0xEE, np.uint8)])
        shared_memory.set_shared_memory_region(self.handle, [X], 5000)
        self.register("r", 3000, 5000)

    def register(self, name, size, offset=0, key=None):
        self.client.register_system_shared_memory(name, key or self.key, size, offset, headers=KEY)

    def read(self, dtype="uint8", shape=(8192,), offset=0):
        return shared_memory.get_contents_as_numpy(self.handle, dtype, shape, offset).copy()

    def infer(self, op="scale", x=("r", 1200, 0), headers=KEY, parameters=None, **outputs):
        asked = [triton.InferRequestedOutput(name) for name in outputs]
        for output, place in zip(asked, outputs.values(), strict=True):
            if place:
                output.set_shared_memory(*place)
        given = triton.InferInput("x", X.shape, "FP32")
        given.set_shared_memory(*x)
        parameters = {"scale": "2"} if parameters is None else parameters
        return self.client.infer(op, [given], outputs=asked or None, parameters=parameters, headers=headers)


@pytest.fixture
def segment(sharing):
    segment = Segment(sharing)
    yield segment
    segment.client.unregister_system_shared_memory(headers=KEY)
    segment.path.touch()
    shared_memory.destroy_shared_memory_region(segment.handle)


@pytest.mark.parametrize("offset", [1600, 1201, 0, 400], ids=["apart", "unaligned", "in place", "overlapping"])
def test_y_goes_where_it_is_asked_to_and_nothing_else_changes(segment, offset):
    expected = segment.read()
    expected[5000 + offset :][:1200] = (X * 2).ravel().view(np.uint8)
    output = segment.infer(y=("r", 1300, offset)).get_output("y")
    assert np.array_equal(segment.read(), expected)
    assert (output["shape"], output["parameters"]["shared_memory_byte_size"], "data" in output) == (
        [3, 100],
        1200,
        False,
    )


def test_two_regions_of_one_segment_may_overlap(segment):
    segment.register("whole", 8192)
    segment.infer("layer_norm", parameters={}, y=("whole", 1200, 5400))
    expected = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)
    np.testing.assert_allclose(segment.read("float32", X.shape, 5400), expected, atol=1e-4)


def test_some_outputs_in_memory_and_some_in_the_reply(segment, qw):
    y, scale = qw.dynamic_quantize(X)
    assert np.array_equal(
        segment.infer("dynamic_quantize", parameters={}, y=None, scale=("r", 12, 2000)).as_numpy("y"), y
    )
    assert np.array_equal(segment.read("float32", (3, 1), 7000), scale)
    assert np.array_equal(segment.infer().as_numpy("y"), X * 2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"x": ("r", 1200, 1801)}, "outside the 3000"),
        ({"x": ("r", 1200, -8)}, "neither negative"),
        ({"x": ("r", 1200, 2**64 - 8)}, "outside the 3000"),
        ({"x": ("r", 1196, 0)}, "takes 1200"),
        ({"x": ("other", 1200, 0)}, "not a registered region"),
        ({"y": ("r", 1200, 1808)}, "outside the 3000"),
        ({"y": ("r", 1199, 1600)}, "takes 1200 bytes"),
        ({"y": ("r", 1199, 0)}, "takes 1200 bytes"),
        ({"headers": {"Authorization": "Bearer two"}}, "not a registered region"),
    ],
)
def test_nothing_is_reached_outside_a_region(segment, call, cause):
    before = segment.read()
    with pytest.raises(InferenceServerException, match=cause):
        segment.infer(**call)
    assert np.array_equal(segment.read(), before)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"x": {"dtype": "float32", "shape": [300], "offset": 1801, "region": "r"}}, "outside the 3000"),
        ({"x": [1], "into": {"region": "r", "offset": 2999, "byte_size": 4}}, "outside the 3000"),
        ({"x": [1], "into": []}, "expected region"),
        (
            {
                "x": {"dtype": "float32", "shape": [300], "offset": 0, "region": "r"},
                "into": {"region": "r", "offset": 1192, "byte_size": 1200},
            },
            "overlaps an input",
        ),
    ],
)
def test_nor_in_the_binary_encoding(sharing, segment, document, cause):
    assert cause in sharing.http.post("/v1/ops/scale", content=framed(document), headers=BINARY).json()["error"]


def test_what_cannot_be_registered(segment, tmp_path):
    (outside := tmp_path / "file").write_bytes(bytes(100))
    (link := FOLDER / f"{segment.key[1:]}-link").symlink_to(outside)
    try:
        for key in (f"/../..{outside}", f"/{segment.key}", f"/.{segment.key}", "..", "/", link.name, "/none", "a\0b"):
            with pytest.raises(InferenceServerException, match=r"expected the name of a segment|cannot open"):
                segment.register("new", 10, key=key)
    finally:
        link.unlink()
    for name, size, offset, cause in (
        ("new", 3193, 5000, "has 8192"),
        ("new", 0, 0, "some bytes"),
        ("r", 8, 0, "already"),
    ):
        with pytest.raises(InferenceServerException, match=cause):
            segment.register(name, size, offset)


def test_a_segment_that_has_shrunk_is_refused_and_the_server_lives(sharing, segment):
    os.truncate(segment.path, 4096)
    with pytest.raises(InferenceServerException, match="has shrunk"):
        segment.infer()
    assert sharing.is_ready()


def test_status_and_unregistering(sharing, segment):
    client, other = segment.client, {"Authorization": "Bearer two"}
    segment.register("a b/c", 16)
    assert "system_shared_memory" in client.get_server_metadata(KEY)["extensions"]
    assert client.get_system_shared_memory_status("r", KEY) == [
        {"name": "r", "key": segment.key, "offset": 5000, "byte_size": 3000}
    ]
    assert client.get_system_shared_memory_status(headers=other) == []
    client.unregister_system_shared_memory(headers=other)
    client.unregister_cuda_shared_memory(headers=KEY)
    client.unregister_system_shared_memory("r", KEY)
    assert [each["name"] for each in client.get_system_shared_memory_status(headers=KEY)] == ["a b/c"]
    assert sharing.metric("quantwire_shared_memory_bytes") == 16
    with pytest.raises(InferenceServerException, match="not a registered region"):
        segment.infer()
    with pytest.raises(InferenceServerException, match="API key"):
        client.get_system_shared_memory_status()


def test_a_segment_without_a_name_serves_while_it_is_used_and_is_then_let_go(sharing, segment):
    segment.infer()
    segment.path.unlink()
    assert np.array_equal(segment.infer().as_numpy("y"), X * 2)
    wait_until(lambda: segment.key[1:] not in open(f"/proc/{sharing.process.pid}/maps").read())  # noqa: SIM115


def test_it_is_off_by_default(server):
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    assert "system_shared_memory" not in client.get_server_metadata()["extensions"]
    with pytest.raises(InferenceServerException, match="--shared-memory"):
        client.register_system_shared_memory("r", "/any", 8)
