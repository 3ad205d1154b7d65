"""Loads plans for the vector machine, and shares large passes among threads."""

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from time import perf_counter
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

from quantwire_kernels import container
from quantwire_kernels.backends.base import MAY_BLOCK_NANOSECONDS, Backend, Kernel, Routine, Task, reference_bytes
from quantwire_kernels.backends.cpu import crew, encoding, entry
from quantwire_kernels.binding import Binding
from quantwire_kernels.plan import Grid, Pass, Primitive
from quantwire_protocol.tensor import Bytes

ELEMENTS_PER_THREAD = 64 << 10
"""Handing work to a helper that is awake takes about as long as a tenth of this many elements."""
WORTH_WAKING_ELEMENTS = 512 << 10
_AWAKE_SECONDS = 60e-6
"""A smaller pass wakes the helpers only if it follows another so closely that they would stay awake for the next."""
_CACHE_LINE = 64
_SERIAL_TORCH_ELEMENTS = 1024
_REFERENCE = "quantwire_kernels.backends.reference"
_NOTHING = np.empty(0, np.uint8)
_MAILBOXES: list[np.ndarray] = []  # They are known by their addresses, and must never be freed.


@cache
def _mailbox(process: int, threads: int, enter: Any) -> int:
    """Starts helpers, for each process, since a fork leaves threads behind."""
    _MAILBOXES.append(mailbox := crew.new_mailbox(threads))
    with suppress(RuntimeError):  # Without its helpers, a caller does all the work itself.
        for helper in range(1, threads):
            arguments = _NOTHING, mailbox, mailbox.ctypes.data, -helper, False
            threading.Thread(target=enter, args=arguments, name="quantwire-kernel", daemon=True).start()
    return mailbox.ctypes.data


@cache
def _torch_thread(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "quantwire-torch")


def _float64_words(binding: Binding) -> Sequence[int]:
    return array("q", array("d", binding.numbers).tobytes())


def _scale_and_bias(pass_: Pass, binding: Binding) -> Sequence[int]:
    """Integers wrap, so any run of products and sums comes to one of each."""
    scale, bias = 1, 0
    for instruction in pass_.code:
        number = 0 if instruction.number is None else int(binding.numbers[instruction.number])
        match instruction.primitive:
            case Primitive.MUL:
                scale, bias = scale * number, bias * number
            case Primitive.ADD:
                bias += number
    return [ctypes.c_int64(each).value for each in (scale, bias)]


_NUMBERS: dict[str, Callable[[Binding], Sequence[int]]] = {"float32": attrgetter("words"), "float64": _float64_words}


class _VectorKernel(Kernel):
    def __init__(self, pass_: Pass, backend: "CpuBackend") -> None:
        self._records, self._workspace_bytes = encoding.encode(pass_)
        self._backend = backend
        self._effort = (1 + len(pass_.code) // 2) * (3 if pass_.work == "float64" or pass_.bands else 1)
        self._numbers = _NUMBERS.get(pass_.work) or partial(_scale_and_bias, pass_)

    def working_bytes(self, grid: Grid) -> int:
        return self._workspace_bytes * self._backend.threads_for(grid)

    def nanoseconds(self, grid: Grid) -> int:
        return grid.rows * (grid.width + 64) * self._effort // 10

    def run(self, grid: Grid, binding: Binding, _: list[Bytes], addresses: list[int]) -> None:
        backend, words = self._backend, entry.launch_words(grid, addresses, self._numbers(binding))
        if (elements := grid.rows * grid.width) < 2 * ELEMENTS_PER_THREAD:
            backend.enter(self._records, words, 0, 1, False)
        else:
            wakes = elements >= WORTH_WAKING_ELEMENTS or perf_counter() - backend.last_shared < _AWAKE_SECONDS
            mailbox = _mailbox(os.getpid(), backend.threads, backend.enter)
            backend.enter(self._records, words, mailbox, backend.threads_for(grid), wakes)
            backend.last_shared = perf_counter()


class _TorchKernel(Kernel):
    def __init__(self, pass_: Pass) -> None:
        self._pass = pass_
        self.is_ready = _REFERENCE in sys.modules

    def compile(self) -> None:
        """Importing torch takes as long as a compile."""
        import_module(_REFERENCE)

    def working_bytes(self, grid: Grid) -> int:
        return reference_bytes(self._pass, grid)

    def nanoseconds(self, grid: Grid) -> int:
        serial = 3 * grid.rows * (grid.width + 64) * (1 + len(self._pass.code) // 2)
        return serial + MAY_BLOCK_NANOSECONDS * (grid.rows * grid.width > _SERIAL_TORCH_ELEMENTS)

    def run(self, grid: Grid, binding: Binding, spaces: list[Bytes], _: list[int]) -> None:
        from quantwire_kernels.backends import reference

        memory = reference.Memory([reference.as_torch(space) for space in spaces], binding)
        # After a fork, OpenMP hangs on the thread that is left, and works on any new one.
        if grid.rows * grid.width > _SERIAL_TORCH_ELEMENTS and threading.current_thread() is threading.main_thread():
            _torch_thread(os.getpid()).submit(reference.run_pass, self._pass, memory).result()
        else:
            reference.run_pass(self._pass, memory)


class CpuBackend(Backend):
    name = "cpu"
    operand_dtypes = frozenset({"float32"})

    def __init__(self, threads: int | None = None) -> None:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            raise RuntimeError("this CPU target lacks the F16C instructions")
        self.enter, self._address_of = entry.build()
        self.threads = threads or min(numba.config.NUMBA_NUM_THREADS, container.cores())
        self.last_shared = 0.0

    def allocate(self, size: int) -> Bytes:
        # NumPy asks for huge pages, which torch does not; a vector that straddles cache lines costs double.
        spare = np.empty(size + _CACHE_LINE, np.uint8)
        start = -self._address_of(spare) % _CACHE_LINE
        return spare[start : start + size]

    def kernel(self, pass_: Pass) -> Kernel:
        return _VectorKernel(pass_, self) if encoding.can_encode(pass_) else _TorchKernel(pass_)

    def execute(self, tasks: Sequence[Task]) -> Routine[None]:
        allocate, has_begun = self.allocate, False
        for task in tasks:
            binding = task.binding
            task.main = allocate(binding.main_bytes) if task.main is None else task.main
            task.further = further = allocate(binding.further_bytes) if binding.further_bytes else _NOTHING
            spaces = [task.main, *task.inputs]
            if binding.places:
                scratch = allocate(binding.scratch_bytes) if binding.scratch_bytes else _NOTHING
                spaces += [(scratch if is_scratch else further)[span] for is_scratch, span in binding.places.values()]
                for buffer in binding.plan.zeroed:
                    spaces[buffer.space][:] = 0
            addresses = [*map(self._address_of, spaces)]
            for index, kernel in enumerate(task.program.kernels):
                if has_begun:
                    yield None
                kernel.run(binding.grids[index], binding, spaces, addresses)
                has_begun = True

    def threads_for(self, grid: Grid) -> int:
        return min(self.threads, grid.rows * grid.width // ELEMENTS_PER_THREAD) or 1
