"""Whole calls beside NVIDIA Triton server, both through shared memory; and our other ways in on one host."""

import secrets
import tempfile
from contextlib import ExitStack

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import shared_memory

from benchmarks.rivals import WIDTH, layer_norm, setup
from benchmarks.servers import SIZES, pipelines_file
from benchmarks.timing import interleaved, save
from quantwire import Client
from quantwire_kernels.engine.sample_calls import random_array
from tests.support.server import running_server


def with_tritonclient(stack, port, x):
    """Two calls: with x already in its region, and copying it there first. Neither copies y out."""
    client, regions = triton.InferenceServerClient(f"127.0.0.1:{port}"), {}
    for name in "xy":
        key = f"/benchmark-{secrets.token_hex(8)}"
        regions[name] = shared_memory.create_shared_memory_region(name, key, x.nbytes)
        stack.callback(shared_memory.destroy_shared_memory_region, regions[name])
        client.register_system_shared_memory(name, key, x.nbytes)
    stack.callback(client.unregister_system_shared_memory)
    given, asked = triton.InferInput("x", x.shape, "FP32"), triton.InferRequestedOutput("y")
    given.set_shared_memory("x", x.nbytes)
    asked.set_shared_memory("y", x.nbytes)

    def in_place():
        client.infer("norm", [given], outputs=[asked])
        return shared_memory.get_contents_as_numpy(regions["y"], np.float32, x.shape)

    def copying():
        shared_memory.set_shared_memory_region(regions["x"], [x])
        return in_place()

    shared_memory.set_shared_memory_region(regions["x"], [x])
    return in_place, copying


def latencies(ours, path, rival_port, x):
    with ExitStack() as stack:
        sharing = stack.enter_context(Client(ours.url, shared_memory=True))
        by_path = stack.enter_context(Client(f"unix://{path}", shared_memory=True))
        tcp, unix = Client(ours.url), Client(f"unix://{path}")
        calls = {}
        for name, client in (("quantwire", sharing), ("unix", by_path)):
            there, out = client.empty(x.shape, x.dtype), client.empty(x.shape, x.dtype)
            there[:] = x
            calls[f"{name} in place"] = lambda client=client, x=there, out=out: client.run("norm", x, out=out)["y"]
            calls[f"{name} copying"] = lambda client=client: client.run("norm", x)["y"]
        for name, port in (("triton", rival_port), ("tritonclient", ours.port)):
            calls[f"{name} in place"], calls[f"{name} copying"] = with_tritonclient(stack, port, x)
        calls |= {"tcp socket": lambda: tcp.run("norm", x)["y"], "unix socket": lambda: unix.run("norm", x)["y"]}
        for name, call in calls.items():
            np.testing.assert_allclose(call(), layer_norm(x), atol=1e-4, err_msg=name)
        return interleaved(calls, 7, 0.15, least=3)


def main():
    setup.install()
    with tempfile.TemporaryDirectory() as folder, setup.running("triton") as rival_port:
        flags = "--shared-memory", "--uds", f"{folder}/socket", "--pipelines", pipelines_file(setup.SCRATCH)
        with running_server("--device", "cpu", *flags) as ours:
            sizes = []
            for size, (rows, _) in SIZES.items():
                seconds = latencies(ours, f"{folder}/socket", rival_port, random_array("float32", (rows, WIDTH)))
                sizes.append({"size": size, "seconds": seconds})
                print(size, "ms:", {name: round(each["median"] * 1e3, 3) for name, each in seconds.items()}, flush=True)
    save("one_host", {"sizes": sizes})


if __name__ == "__main__":
    main()
