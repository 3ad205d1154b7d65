"""What the other ways of making a call cost, each beside the plainest way of doing the same work."""

import http.client
import itertools
import json

import numpy as np
import pyarrow as pa

from benchmarks.timing import interleaved, save
from quantwire import Client
from quantwire_kernels.engine.sample_calls import random_array
from tests.support.bodies import BINARY, batch_body, binary_body, fixed_lists
from tests.support.server import running_server

DISTINCT_CALLS = 3000  # More than any cache holds.


def poster(port, op, body, headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post():
        connection.request("POST", f"/v1/ops/{op}", body, headers)
        reply = connection.getresponse()
        reply.readinto(np.empty(reply.length, np.uint8))
        assert reply.status == 200

    return post


def batches(server):
    client = Client(server.url)
    for count, most_rows, width in (
        *itertools.product((256, 1000, 4096), [1], (200, 1024)),
        (2000, 37, 312),
        (4096, 21, 768),
    ):
        rows = np.random.default_rng(0).integers(1, most_rows + 1, count)
        items = [{"x": random_array("float32", (each, width))} for each in rows]
        x, label = np.concatenate([item["x"] for item in items]), f"{count} items of width {width}"
        label += f", 1 to {most_rows} rows" if most_rows > 1 else ", one row"
        yield (
            f"SDK batch, {label}",
            "the rows stacked",
            lambda items=items: client.batch("layer_norm", items),
            lambda x=x: client.layer_norm(x),
        )
        yield (
            f"Binary body, {label}",
            "the rows stacked",
            poster(server.port, "layer_norm", batch_body(items), BINARY),
            poster(server.port, "layer_norm", binary_body(x), BINARY),
        )


def new_calls(server):
    """Each is beside a call of the middle size, so that both move the same bytes on average."""
    client, x, weight = Client(server.url), random_array("float32", (DISTINCT_CALLS, 4)), random_array("float32", (4,))
    scales, wide = itertools.count(1.5), random_array("float32", (3, 1280))
    counts = itertools.cycle(np.random.default_rng(0).permutation(range(2, DISTINCT_CALLS)).tolist())
    for op in ("scale", "quantize_linear"):
        yield (
            f"`{op}`, a new scale",
            "a repeated call",
            lambda op=op: client.run(op, wide, scale=next(scales)),
            lambda op=op: client.run(op, wide, scale=1.5),
        )
    for op, arguments in (("scale", {}), ("layer_norm", {"weight": weight, "bias": weight}), ("dynamic_quantize", {})):
        yield (
            f"`{op}`, a new row count",
            "a repeated call",
            lambda op=op, arguments=arguments: client.run(op, x[: next(counts)], **arguments),
            lambda op=op, arguments=arguments: client.run(op, x[: DISTINCT_CALLS // 2], **arguments),
        )


def encodings(server):
    binary, text = Client(server.url), Client(server.url, encoding="base64")
    large, row, lists = (random_array("float32", shape) for shape in ((1365, 3072), (1, 1536), (48, 1024)))
    table = pa.table({"x": fixed_lists(row)})
    yield "base64, 16 MiB", "binary", lambda: text.layer_norm(large), lambda: binary.layer_norm(large)
    yield "`table`, one row", "binary", lambda: binary.table("layer_norm", table), lambda: binary.layer_norm(row)
    yield (
        "1 MB of JSON numbers",
        "binary",
        poster(server.port, "layer_norm", json.dumps({"x": lists.tolist()}).encode(), {}),
        poster(server.port, "layer_norm", binary_body(lists), BINARY),
    )


def main():
    rows = []
    with running_server("--device", "cpu") as server:
        for label, beside, way, plain in itertools.chain(batches(server), new_calls(server), encodings(server)):
            seconds = interleaved({"way": way, "plain": plain}, rounds=7, seconds=0.1, least=3)
            rows.append({"label": label, "beside": beside, "seconds": seconds})
            way_ms, plain_ms = (each["median"] * 1e3 for each in seconds.values())
            print(f"{label}: {way_ms:.3f} ms, {way_ms / plain_ms:.2f}x {beside}", flush=True)
    save("ways_in", {"rows": rows})


if __name__ == "__main__":
    main()
