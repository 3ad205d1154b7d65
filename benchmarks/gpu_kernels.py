"""Sample calls that live on a device, and how to time them there."""

import statistics
import time
from math import prod

import torch

from benchmarks import peers
from quantwire_kernels.backends.transfers import Region
from quantwire_kernels.binding import Binding
from quantwire_kernels.engine.sample_calls import sample_arguments
from quantwire_kernels.plan import FIRST_INPUT, MAIN, PADDING, padded
from quantwire_kernels.planning.planner import make_plan
from quantwire_protocol.call import Call, freeze, separate
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.tensor import Spec

LABELS = list(peers.EAGER)


def sample(label, dtype, width, x_bytes):
    """The call, with specs for tensors, sized so that x has at least `x_bytes`."""

    def with_rows(rows):
        for name, op, arguments in sample_arguments(rows, width, dtype, lambda dtype, shape, _: Spec(dtype, shape)):
            if name == label:
                specs = separate(op, arguments, lambda spec: spec)
                return Call(op, freeze(arguments), specs)
        raise KeyError(label)

    return with_rows(-(-x_bytes // with_rows(128).tensors["x"].nbytes) * 128)


def random_bytes(spec, device):
    if "int" in spec.dtype or BITS[spec.dtype] == 4:
        data = torch.randint(256, (spec.nbytes,), dtype=torch.uint8, device=device)
    elif spec.dtype == "float8_e8m0fnu":
        data = torch.randint(124, 128, (spec.nbytes,), dtype=torch.uint8, device=device)
    else:
        data = torch.randn(prod(spec.shape), dtype=torch.float16, device=device).to(getattr(torch, spec.dtype))
    return torch.nn.functional.pad(data.view(torch.uint8), (0, -spec.nbytes % PADDING))


class OnDevice:
    """A call's buffers, with several sets of inputs so that no run finds its x in the cache."""

    def __init__(self, backend, call, sets=2):
        self.call = call
        self.plan = make_plan(call)
        self.binding = binding = Binding(self.plan)
        sizes = [binding.main_bytes, *(own.buffer.bytes_at(0) for own in self.plan.own)]
        main, *own = (torch.zeros(padded(size), dtype=torch.uint8, device=backend.device) for size in sizes)
        self.spaces = [
            [main, *(random_bytes(spec, backend.device) for spec in call.tensors.values()), *own] for _ in range(sets)
        ]
        self.moved = sum(spec.nbytes for spec in [*call.tensors.values(), *binding.outputs.values()])

    def ours(self, kernels):
        """Takes a compiled kernel for each pass to run, by its index."""
        regions = [[Region.of(space) for space in spaces] for spaces in self.spaces]

        def run(turn):
            spaces = regions[turn % len(regions)]
            for buffer in self.plan.zeroed:
                spaces[buffer.space].memory.zero_()
            for index, kernel in kernels.items():
                kernel.run(self.binding.grids[index], self.binding, spaces)

        return run

    def peer(self, function):
        arguments = [
            peers.torch_arguments(
                self.call,
                {
                    path: peers.typed(data, spec)
                    for (path, spec), data in zip(self.call.tensors.items(), spaces[FIRST_INPUT:], strict=False)
                },
            )
            for spaces in self.spaces
        ]
        return lambda turn: function(**arguments[turn % len(arguments)])

    def copy(self):
        """Reads and writes as many bytes in all as the call does."""
        size = self.moved // 2 // 512 * 512
        buffers = [random_bytes(Spec("uint8", (size,)), self.spaces[0][0].device) for _ in range(3)]
        return lambda turn: buffers[2].copy_(buffers[turn % 2])

    def y(self):
        return peers.typed(self.spaces[0][MAIN], self.binding.outputs["y"])


def seconds(run, repeats=5, turns=8):
    """The median time of a run, from CUDA events around several back to back."""
    run(0)
    times = []
    for _ in range(repeats if torch.cuda.is_available() else 0):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        run(1)  # Keeps the card busy while the first timed run is launched.
        start.record()
        for turn in range(turns):
            run(turn)
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3 / turns)
    if not times:
        started = time.perf_counter()
        run(1)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
