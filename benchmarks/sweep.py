"""Every op over shapes that nothing was tuned to, beside eager torch: as a kernel, then through each interface."""

import asyncio

import numpy as np
import pyarrow as pa
import torch

from benchmarks import kernels
from benchmarks.timing import save
from quantwire import AsyncClient, Client
from quantwire_kernels.backends.cpu.backend import CpuBackend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call, random_array, sample_arguments
from quantwire_service.runtime import malloc
from tests.support.server import running_server

SHAPES = [
    (8192, 1),
    (1_000_000, 1),
    (1_000_000, 7),
    (2731, 384),
    (1049, 1000),
    (205, 5120),
    (1, 262_147),
    (16, 262_147),
]


def other_cases():
    """(label, op, arguments, the same in eager torch), for what the samples leave out."""
    for shape, axis in (((32, 64, 56, 56), 1), ((4096, 1000), 0), ((100_000, 16, 3), 1), ((1_000_000, 3), 0)):
        x, scales = random_array("float32", shape), random_array("float32", (shape[axis],))
        spread = torch.from_numpy(scales).view(-1, *[1] * (len(shape) - axis - 1))
        yield (
            f"per_channel_scale axis {axis}",
            "per_channel_scale",
            {"x": x, "scales": scales, "axis": axis},
            lambda x, spread=spread: x * spread,
        )
    x, codes = random_array("float32", (1024, 1008)), random_array("int8", (1024, 1008))
    for block in ((1, 2), (1, 7), (1, 16), (32, 1)):
        scale = random_array("float32", (1024 // block[0], 1008 // block[1]))
        grid, spread = (1024 // block[0], block[0], -1, block[1]), torch.from_numpy(scale)[:, None, :, None]

        def quantize(x, grid=grid):
            scale = x.view(grid).abs().amax((1, 3), keepdim=True) / 127
            return (x.view(grid) / scale).round().clamp(-128, 127).to(torch.int8)

        given = {"x": codes, "scale": scale, "block_size": list(block)}
        yield (
            f"dequantize_linear block {block}",
            "dequantize_linear",
            given,
            lambda x, grid=grid, spread=spread: x.view(grid) * spread,
        )
        yield f"dynamic_quantize block {block}", "dynamic_quantize", {"x": x, "block_size": list(block)}, quantize
    for dtype in ("int8", "int32", "int64", "float64"):
        yield "scale", "scale", {"x": random_array(dtype, (1024, 1000)), "scale": 3, "bias": 1}, lambda x: x * 3 + 1
    yield (
        "layer_norm",
        "layer_norm",
        {"x": random_array("float64", (1024, 1000))},
        lambda x: torch.nn.functional.layer_norm(x, (1000,)),
    )


def other_kernels():
    engine = Engine(CpuBackend())
    for label, op, arguments, eager in other_cases():
        call, x = make_call(op, **arguments), torch.from_numpy(arguments["x"])
        runs = {"quantwire": lambda call=call: engine.run(call), "eager": lambda eager=eager, x=x: eager(x)}
        yield kernels.row(label, str(arguments["x"].dtype), tuple(x.shape), runs)


def interfaces():
    """Each op's time through each client and encoding, as a multiple of the sync client's binary call."""
    loop = asyncio.new_event_loop()
    with running_server("--device", "cpu") as server:
        binary, base64, awaited = Client(server.url), Client(server.url, encoding="base64"), AsyncClient(server.url)
        for shape in ((1, 384), (100_000, 7), (1049, 1000), (4, 262_147)):
            for label, op, arguments in sample_arguments(*shape, "float16"):
                runs = {
                    "binary": lambda op=op, given=arguments: binary.run(op, **given),
                    "base64": lambda op=op, given=arguments: base64.run(op, **given),
                    "async": lambda op=op, given=arguments: loop.run_until_complete(awaited.run(op, **given)),
                }
                if arguments["x"].dtype == np.float16 and not {"block_size", "per_tensor"} & arguments.keys():
                    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(arguments["x"].ravel(), shape[1])})
                    shared = {name: value for name, value in arguments.items() if name != "x"}
                    runs["arrow"] = lambda op=op, table=table, given=shared: binary.table(op, table, **given)
                yield kernels.row(label, "float16", shape, runs, pause=0)


def main():
    malloc.keep_freed_memory(2 << 30)
    rows = kernels.measure(SHAPES, ["float32", "float16", "bfloat16"], all_peers=False, rounds=2)
    save("sweep", {"kernels": [*rows, *other_kernels()], "interfaces": list(interfaces())})


if __name__ == "__main__":
    main()
