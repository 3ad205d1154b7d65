"""The CPU kernels beside eager torch, `torch.compile`, ONNX Runtime and a plain copy.

Every contestant allocates its result, in one process and under the server's malloc settings, so that none of them
pays for page faults that another is spared. Ours is timed from a decoded call, plan lookup and checks included.
"""

import argparse
import re

import torch

from benchmarks import peers
from benchmarks.onnx_peer import onnx_runner
from benchmarks.timing import interleaved, save
from quantwire_kernels.backends.cpu.backend import CpuBackend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call, sample_arguments
from quantwire_service.runtime import malloc

ROWS = (1, 64, 512, 4096)  # Of 4096 float32: 16 KiB, 1 MiB, 8 MiB and 64 MiB.
SPIN_SECONDS = 0.03  # OpenMP's and ONNX Runtime's threads spin after a call, on cores that the next one needs.


def as_torch(tensor):
    return peers.typed(torch.from_numpy(tensor.data), tensor.spec)


def contestants(engine, label, op, arguments, all_peers):
    call = make_call(op, **arguments)
    (outputs,) = engine.run(call)
    given = peers.torch_arguments(call, {path: as_torch(tensor) for path, tensor in call.tensors.items()})
    others = {"eager": lambda: peers.EAGER[label](**given)}
    if all_peers:
        compiled = peers.compiled(label)
        others |= {"compiled": lambda: compiled(**given), "onnxruntime": onnx_runner(label, arguments)}
    others = {name: run for name, run in others.items() if run}
    for name, run in others.items():
        peers.require_agreement(f"{name} on {label}", run(), as_torch(outputs["y"]))
    moved = sum(len(tensor.data) for tensor in [call.tensors["x"], *outputs.values()])
    source = torch.ones(-(-moved // 8), dtype=torch.float32)
    return {"quantwire": lambda: engine.run(call), **others, "copy": source.clone}


def row(label, dtype, shape, runs, rounds=3, pause=SPIN_SECONDS):
    """Times the runs, and prints each one's time as a multiple of the first's."""
    times = interleaved(runs, rounds, 0.02, pause=pause)
    first, *others = times
    ratios = (f"{name} {times[name]['median'] / times[first]['median']:.2f}x" for name in others)
    print(f"{label:31} {dtype:8} {shape!s:14} {times[first]['median'] * 1e6:9.1f} us ", *ratios, flush=True)
    return {"label": label, "dtype": dtype, "shape": shape, "seconds": times}


def measure(shapes, dtypes, labels="", all_peers=True, rounds=3):
    engine, rows = Engine(CpuBackend()), []
    for shape in shapes:
        for dtype in dtypes:
            for label, op, arguments in sample_arguments(*shape, dtype):
                odd_nibbles = shape[1] % 2 and re.search("int4|fp4", label)  # Torch cannot hold those rows.
                if re.search(labels, label) and not odd_nibbles:
                    rows.append(row(label, dtype, shape, contestants(engine, label, op, arguments, all_peers), rounds))
    return rows


def main(flags=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", default="", help="a regular expression; results are saved only without it")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    options = parser.parse_args(flags)
    shapes = [(rows, 4096) for rows in options.rows]
    # First as a user's script runs, with glibc's defaults.
    untuned = [] if options.labels else measure(shapes[-1:], options.dtypes[:1])
    malloc.keep_freed_memory(2 << 30)
    rows = measure(shapes, options.dtypes, options.labels)
    if not options.labels:
        save("kernels", {"default_malloc": untuned, "rows": rows})


if __name__ == "__main__":
    main()
