"""Loads plans for the vector machine, and shares large passes among threads."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numba
import numpy as np
from numba.core.registry import cpu_target

from quantwire_kernels import container
from quantwire_kernels.backends.base import MAY_BLOCK_NANOSECONDS, Backend, Routine, Task, reference_bytes
from quantwire_kernels.backends.cpu import encoding, entry
from quantwire_kernels.plan import Pass, Plan
from quantwire_protocol.tensor import Bytes

ELEMENTS_PER_THREAD = 256 << 10
"""Waking a thread takes about as long as working through this many elements."""
_PATIENCE = 20_000  # About 0.1 ms: a helper's last share usually ends sooner than a sleeper would wake.
_CACHE_LINE = 64
_SERIAL_TORCH_ELEMENTS = 1024
_REFERENCE = "quantwire_kernels.backends.reference"
_NOTHING = np.empty(0, np.uint8)

_Launcher = Callable[[list[Bytes], list[int]], object]
"""Takes a plan's spaces, and their addresses."""


class CpuBackend(Backend):
    name = "cpu"
    operand_dtypes = frozenset({"float32"})

    def __init__(self, threads: int | None = None) -> None:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            raise RuntimeError("this CPU target lacks the F16C instructions")
        self._run_pass, self._address_of = entry.build()
        self._threads = threads or min(numba.config.NUMBA_NUM_THREADS, container.cores())
        self._pools: dict[int, ThreadPoolExecutor] = {}

    def allocate(self, size: int) -> Bytes:
        # NumPy asks for huge pages, which torch does not; a vector that straddles cache lines costs double.
        spare = np.empty(size + _CACHE_LINE, np.uint8)
        start = -self._address_of(spare) % _CACHE_LINE
        return spare[start : start + size]

    def working_bytes(self, pass_: Pass) -> int:
        if pass_.work != "float32":
            return reference_bytes(pass_)
        return encoding.encode(pass_).workspace_bytes * self._threads_for(pass_)

    def nanoseconds(self, pass_: Pass) -> int:
        tuned = pass_.rows * (pass_.width + 64) * (1 + len(pass_.code) // 2) // 10
        if pass_.work == "float32":
            return tuned
        return 30 * tuned + MAY_BLOCK_NANOSECONDS * (pass_.rows * pass_.width > _SERIAL_TORCH_ELEMENTS)

    def must_compile(self, plan: Plan) -> bool:
        """Importing torch takes as long as a compile."""
        return _REFERENCE not in sys.modules and any(pass_.work != "float32" for pass_ in plan.passes)

    def execute(self, tasks: Sequence[Task]) -> Routine[None]:
        allocate, has_begun = self.allocate, False
        for task in tasks:
            plan = task.program.plan
            task.main = allocate(plan.main_bytes) if task.main is None else task.main
            task.further = allocate(plan.further_bytes) if plan.further_bytes else _NOTHING
            scratch = allocate(plan.scratch_bytes) if plan.scratch_bytes else _NOTHING
            spaces = [task.main, task.further, scratch, *task.inputs]
            for buffer in plan.zeroed:
                spaces[buffer.space][buffer.offset : buffer.stop] = 0
            addresses = [*map(self._address_of, spaces), *entry.COUNTERS]
            for launch in task.program.launchers:
                if has_begun:
                    yield None
                launch(spaces, addresses)
                has_begun = True

    def launcher(self, pass_: Pass) -> _Launcher:
        if pass_.work != "float32":
            return self._through_torch(pass_)
        encoded, helpers, run_pass = encoding.encode(pass_).records, self._threads_for(pass_) - 1, self._run_pass
        if helpers:
            return partial(self._run_together, encoded, helpers)
        return lambda _, addresses: run_pass(encoded, np.array(addresses), 0)

    def _threads_for(self, pass_: Pass) -> int:
        return max(1, min(self._threads, pass_.rows * pass_.width // ELEMENTS_PER_THREAD))

    def _pool(self) -> ThreadPoolExecutor:
        """One for each process, since a fork leaves the threads behind."""
        if (process := os.getpid()) not in self._pools:
            self._pools.setdefault(process, ThreadPoolExecutor(max(self._threads - 1, 1), "quantwire-kernel"))
        return self._pools[process]

    def _run_together(self, encoded: Bytes, helpers: int, _: list[Bytes], addresses: list[int]) -> None:
        shared, pool = np.array(addresses), self._pool()
        futures: list[Future[bool]] = []
        done = False
        try:
            with suppress(RuntimeError):  # Once the main thread has ended, no pool takes work.
                futures.extend(pool.submit(self._run_pass, encoded, shared, 0) for _ in range(helpers))
            done = self._run_pass(encoded, shared, _PATIENCE)
        finally:
            # A helper that has not started has nothing left to do; the rest may still write to the buffers.
            for future in futures:
                if not future.cancel() and not done:
                    future.result()

    def _through_torch(self, pass_: Pass) -> _Launcher:
        from quantwire_kernels.backends import reference

        def run(spaces: list[Bytes], _: list[int]) -> None:
            reference.run_pass(pass_, [reference.as_torch(space) for space in spaces])

        def off_the_main_thread(spaces: list[Bytes], addresses: list[int]) -> None:
            """After a fork, OpenMP hangs on the thread that is left, and works on any new one."""
            if threading.current_thread() is threading.main_thread():
                return self._pool().submit(run, spaces, addresses).result()
            return run(spaces, addresses)

        return run if pass_.rows * pass_.width <= _SERIAL_TORCH_ELEMENTS else off_the_main_thread
