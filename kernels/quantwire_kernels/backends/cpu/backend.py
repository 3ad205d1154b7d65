"""Loads plans for the vector machine, and shares large passes among threads."""

import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import numba
import numpy as np
from numba.core.registry import cpu_target

from quantwire_kernels import container
from quantwire_kernels.backends.base import MAY_BLOCK_NANOSECONDS, Backend, Kernel, Routine, Task, reference_bytes
from quantwire_kernels.backends.cpu import encoding, entry
from quantwire_kernels.binding import Binding
from quantwire_kernels.plan import Grid, Pass
from quantwire_protocol.tensor import Bytes

ELEMENTS_PER_THREAD = 256 << 10
"""Waking a thread takes about as long as working through this many elements."""
_PATIENCE = 20_000  # About 0.1 ms: a helper's last share usually ends sooner than a sleeper would wake.
_CACHE_LINE = 64
_SERIAL_TORCH_ELEMENTS = 1024
_REFERENCE = "quantwire_kernels.backends.reference"
_NOTHING = np.empty(0, np.uint8)


class _VectorKernel(Kernel):
    def __init__(self, pass_: Pass, backend: "CpuBackend") -> None:
        self._records, self._workspace_bytes = encoding.encode(pass_)
        self._effort, self._backend = 1 + len(pass_.code) // 2, backend

    def working_bytes(self, grid: Grid) -> int:
        return self._workspace_bytes * self._backend.threads_for(grid)

    def nanoseconds(self, grid: Grid) -> int:
        return grid.rows * (grid.width + 64) * self._effort // 10

    def run(self, grid: Grid, binding: Binding, _: list[Bytes], addresses: list[int]) -> None:
        backend, words = self._backend, entry.launch_words(grid, addresses, binding.words)
        if grid.rows * grid.width < 2 * ELEMENTS_PER_THREAD:
            backend.run_pass(self._records, words, 0)
        else:
            backend.run_together(self._records, words, backend.threads_for(grid) - 1)


class _TorchKernel(Kernel):
    def __init__(self, pass_: Pass, backend: "CpuBackend") -> None:
        self._pass, self._backend = pass_, backend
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
            self._backend.pool().submit(reference.run_pass, self._pass, memory).result()
        else:
            reference.run_pass(self._pass, memory)


class CpuBackend(Backend):
    name = "cpu"
    operand_dtypes = frozenset({"float32"})

    def __init__(self, threads: int | None = None) -> None:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            raise RuntimeError("this CPU target lacks the F16C instructions")
        self.run_pass, self._address_of = entry.build()
        self._threads = threads or min(numba.config.NUMBA_NUM_THREADS, container.cores())
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def allocate(self, size: int) -> Bytes:
        # NumPy asks for huge pages, which torch does not; a vector that straddles cache lines costs double.
        spare = np.empty(size + _CACHE_LINE, np.uint8)
        start = -self._address_of(spare) % _CACHE_LINE
        return spare[start : start + size]

    def kernel(self, pass_: Pass) -> Kernel:
        return (_VectorKernel if pass_.work == "float32" else _TorchKernel)(pass_, self)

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
            for kernel, grid in zip(task.program.kernels, binding.grids, strict=False):
                if has_begun:
                    yield None
                kernel.run(grid, binding, spaces, addresses)
                has_begun = True

    def threads_for(self, grid: Grid) -> int:
        return min(self._threads, grid.rows * grid.width // ELEMENTS_PER_THREAD) or 1

    def pool(self) -> ThreadPoolExecutor:
        """One for each process, since a fork leaves the threads behind."""
        if (process := os.getpid()) not in self._pools:
            self._pools.setdefault(process, ThreadPoolExecutor(max(self._threads - 1, 1), "quantwire-kernel"))
        return self._pools[process]

    def run_together(self, encoded: Bytes, words: np.ndarray, helpers: int) -> None:
        pool = self.pool()
        futures: list[Future[bool]] = []
        done = False
        try:
            with suppress(RuntimeError):  # Once the main thread has ended, no pool takes work.
                futures.extend(pool.submit(self.run_pass, encoded, words, 0) for _ in range(helpers))
            done = self.run_pass(encoded, words, _PATIENCE)
        finally:
            # A helper that has not started has nothing left to do; the rest may still write to the buffers.
            for future in futures:
                if not future.cancel() and not done:
                    future.result()
