"""Whole calls beside other servers, on loopback: latency through each one's usual client, and calls a second."""

import argparse
import base64
import http.client
import itertools
import json
import os
import re
import statistics
import subprocess
from contextlib import ExitStack

import httpx
import numpy as np
import pyarrow as pa
import tritonclient.http as triton
from safetensors.numpy import save_file

from benchmarks.rivals import BIAS, OTHER_WIDTH, WEIGHT, WIDTH, layer_norm, setup
from benchmarks.timing import interleaved, save
from quantwire import Client
from quantwire_kernels.engine.sample_calls import random_array
from tests.support.bodies import fixed_lists, inference_body
from tests.support.server import running_server

SIZES = {"16 KiB": (1, 32), "1 MiB": (64, 4), "16 MiB": (1024, 4)}  # Rows, and wrk's connections.
RIVALS = ("triton", "mosec", "fastapi", "echo")
INFER = "/v2/models/norm/infer"


def pipelines_file(folder):
    pipelines = {}
    for name, width in (("norm", WIDTH), ("other", OTHER_WIDTH)):
        save_file({"weight": WEIGHT[:width], "bias": BIAS[:width]}, folder / f"{name}.safetensors")
        steps = [{"op": "layer_norm", "weight": "weight", "bias": "bias"}]
        shape = {"dtype": "float32", "shape": [-1, width]}
        pipelines[name] = {"tensors": f"{name}.safetensors", "input": shape, "steps": steps}
    (folder / "pipelines.yaml").write_text(json.dumps(pipelines))
    return folder / "pipelines.yaml"


def as_json(x):
    return {"shape": x.shape, "data": base64.b64encode(x).decode()}


def clients(ports, x):
    """Each takes an array and gives an array."""
    url = f"http://127.0.0.1:{ports['quantwire']}"
    binary, text, plain, table = (
        Client(url),
        Client(url, encoding="base64"),
        httpx.Client(),
        pa.table({"x": fixed_lists(x)}),
    )

    def with_tritonclient(port):
        client = triton.InferenceServerClient(f"127.0.0.1:{port}")
        return lambda: client.infer("norm", [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]).as_numpy(
            "y"
        )

    def with_http_client(port, path, body=x.data, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", port)

        def call():
            connection.request("POST", path, body, headers or {})
            reply = connection.getresponse()
            reply.readinto(result := np.empty(reply.length, np.uint8))
            return result[-x.nbytes :].view(np.float32)

        return call

    def with_httpx():
        reply = plain.post(f"http://127.0.0.1:{ports['fastapi']}/layer_norm", json=as_json(x), timeout=60)
        return np.frombuffer(base64.b64decode(reply.json()["data"]), np.float32)

    return {
        "quantwire": lambda: binary.run("norm", x)["y"],
        "quantwire base64": lambda: text.run("norm", x)["y"],
        "quantwire arrow": lambda: binary.table("norm", table)["x"].chunk(0).values.to_numpy(),
        "quantwire v2": with_http_client(ports["quantwire"], INFER, *inference_body(x)),
        "quantwire tritonclient": with_tritonclient(ports["quantwire"]),
        "triton": with_tritonclient(ports["triton"]),
        "mosec": with_http_client(ports["mosec"], "/inference"),
        "fastapi": with_httpx,
        "echo": with_http_client(ports["echo"], "/"),
    }


def latencies(ports, x, rounds):
    calls = clients(ports, x)
    for name, call in calls.items():
        np.testing.assert_allclose(
            call().reshape(x.shape), x if name == "echo" else layer_norm(x), atol=1e-4, err_msg=name
        )
    return interleaved(calls, rounds, 0.25, least=3)


def wrk(port, path, body, headers, connections, seconds):
    (setup.SCRATCH / "body").write_bytes(body)
    (setup.SCRATCH / "post.lua").write_text('wrk.method = "POST"\nwrk.body = io.open("body", "rb"):read("*a")\n')
    flags = [
        "-t1",
        f"-c{connections}",
        f"-d{seconds}s",
        "--timeout=30s",
        "-spost.lua",
        *(f"-H{k}: {v}" for k, v in headers.items()),
    ]
    variables = os.environ | {"LD_LIBRARY_PATH": str(setup.LIBRARIES)}
    printed = subprocess.check_output(
        [setup.WRK, *flags, f"http://127.0.0.1:{port}{path}"], cwd=setup.SCRATCH, env=variables, text=True
    )
    if "Non-2xx" in printed or "Socket errors" in printed:
        raise SystemExit(f"a call under wrk failed:\n{printed}")
    return float(re.search(r"Requests/sec:\s*(\S+)", printed)[1])


def rates(ports, x, connections, rounds):
    requests = dict.fromkeys(("quantwire", "workers", "triton", "echo"), (INFER, *inference_body(x))) | {
        "mosec": ("/inference", x.tobytes(), {}),
        "fastapi": ("/layer_norm", json.dumps(as_json(x)).encode(), {"Content-Type": "application/json"}),
    }
    runs = [
        {name: wrk(ports[name], *request, connections, 2) for name, request in requests.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(run[name] for run in runs) for name in requests}


def small_calls(ports, rounds):
    """Calls a second in each round, with the width and the number of callers varied."""
    for (width, model), connections in itertools.product(((WIDTH, "norm"), (OTHER_WIDTH, "other")), (8, 32, 128)):
        request = inference_body(random_array("float32", (1, width)))
        paths = dict.fromkeys(("quantwire", "workers"), f"/v2/models/{model}/infer") | {"triton": INFER}
        runs = {name: [] for name in paths}
        for name in [*paths] * rounds:
            runs[name].append(wrk(ports[name], paths[name], *request, connections, 2))
        print(width, connections, runs, flush=True)
        yield {"width": width, "connections": connections, "calls_per_second": runs}


def main(flags=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args(flags).rounds
    setup.install()
    with ExitStack() as stack:
        flags = "--device", "cpu", "--pipelines", pipelines_file(setup.SCRATCH)
        ports = {
            name: stack.enter_context(running_server(*flags, "--workers", workers)).port
            for name, workers in (("quantwire", 1), ("workers", os.cpu_count()))
        }
        ports |= {name: stack.enter_context(setup.running(name)) for name in RIVALS}
        sizes = []
        for size, (rows, connections) in SIZES.items():
            x = random_array("float32", (rows, WIDTH))
            seconds, per_second = latencies(ports, x, rounds), rates(ports, x, connections, rounds)
            sizes.append({"size": size, "seconds": seconds, "calls_per_second": per_second})
            print(size, "ms:", {name: round(each["median"] * 1e3, 3) for name, each in seconds.items()})
            print(size, "calls/s:", per_second, flush=True)
        small = list(small_calls(ports, rounds))
    save("servers", {"sizes": sizes, "small_calls": small})


if __name__ == "__main__":
    main()
