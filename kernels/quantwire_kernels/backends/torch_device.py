"""Moves a plan's tensors to a torch device and back. Its passes run there as a subclass sees fit."""

from collections.abc import Callable, Sequence

import torch

from quantwire_kernels.backends import reference
from quantwire_kernels.backends.base import Backend, Program
from quantwire_kernels.plan import Pass, Plan
from quantwire_kernels.planning.builder import PADDING
from quantwire_protocol.tensor import Bytes

Launcher = Callable[[reference.Spaces], None]


class ReferenceBackend(Backend):
    """Plain torch. On CUDA, copies and kernels are only enqueued, in order, on the current stream."""

    name = "reference"
    queues_work = True

    def __init__(self, device: str) -> None:
        self.device = device
        self._device = torch.device(device)
        self._is_cuda = self._device.type == "cuda"
        self.adopt_thread()
        self._nothing = self._empty(0)
        # Both hold the host array too: that keeps its id unique, and its memory alive during a copy.
        self._resident: dict[int, tuple[Bytes, torch.Tensor]] = {}
        self._in_flight: dict[int, tuple[Bytes, torch.Tensor]] = {}

    def adopt_thread(self) -> None:
        if self._is_cuda:
            torch.cuda.set_device(self._device)

    def launcher(self, step: Pass) -> Launcher:
        return lambda spaces: reference.run_pass(step, spaces)

    def working_bytes(self, step: Pass) -> int:
        return reference.working_bytes(step)

    def allocate(self, size: int) -> Bytes:
        return self._host(size).numpy()

    def keep(self, data: Bytes) -> None:
        self._resident[id(data)] = data, self._upload(data)
        self.synchronize()

    def trim(self, keep: int) -> None:
        # Torch keeps freed pinned blocks for each size apart, and never lets go of them by itself.
        if self._is_cuda and torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) > keep:
            torch._C._host_emptyCache()

    def synchronize(self) -> None:
        try:
            if self._is_cuda:
                torch.cuda.current_stream(self._device).synchronize()
        finally:
            self._in_flight.clear()

    def load(self, plan: Plan) -> Program:
        launches = [self.launcher(step) for step in plan.passes]

        def program(inputs: Sequence[Bytes]) -> Bytes:
            outputs = self._empty(plan.output_bytes)
            scratch = self._empty(plan.scratch_bytes) if plan.scratch_bytes else self._nothing
            spaces = [outputs, scratch, *map(self._upload, inputs)]
            for buffer in plan.zeroed:
                spaces[buffer.space][buffer.offset : buffer.stop].zero_()
            for launch in launches:
                launch(spaces)
            return self._host(plan.output_bytes).copy_(outputs, non_blocking=True).numpy()

        return program

    def _host(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._is_cuda)

    def _empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _upload(self, data: Bytes) -> torch.Tensor:
        """A tensor that batch items share goes up once."""
        if known := self._resident.get(id(data)) or self._in_flight.get(id(data)):
            return known[1]
        size = len(data)
        uploaded = self._empty(size + -size % PADDING)
        if size:
            (uploaded[:size] if size % PADDING else uploaded).copy_(torch.from_numpy(data), non_blocking=True)
        self._in_flight[id(data)] = data, uploaded
        return uploaded
