"""Loads plans for the vector machine, and shares large passes among threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numba.core.registry import cpu_target

from quantwire_kernels.backends import reference
from quantwire_kernels.backends.base import Backend, Program
from quantwire_kernels.backends.cpu import encoding, entry
from quantwire_kernels.plan import Pass, Plan
from quantwire_protocol.tensor import Bytes

ELEMENTS_PER_THREAD = 256 << 10
"""Waking a thread takes about as long as working through this many elements."""
_PATIENCE = 20_000  # About 0.1 ms: a helper's last share usually ends sooner than a sleeper would wake.
_CACHE_LINE = 64
_NOTHING = np.empty(0, np.uint8)

_Run = Callable[[list[Bytes], list[int]], None]


class CpuBackend(Backend):
    name = "cpu"
    operand_dtypes = frozenset({"float32"})

    def __init__(self, threads: int = numba.config.NUMBA_NUM_THREADS) -> None:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            raise RuntimeError("this CPU target lacks the F16C instructions")
        self._run_pass, self._address_of = entry.build()
        self._threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "quantwire-kernel")

    def allocate(self, size: int) -> Bytes:
        # NumPy asks for huge pages, which torch does not; a vector that straddles cache lines costs double.
        spare = np.empty(size + _CACHE_LINE, np.uint8)
        start = -self._address_of(spare) % _CACHE_LINE
        return spare[start : start + size]

    def working_bytes(self, step: Pass) -> int:
        if step.work != "float32":
            return reference.working_bytes(step)
        return encoding.encode(step)[1] * self._threads_for(step)

    def load(self, plan: Plan) -> Program:
        runs = [self._runner(step) for step in plan.passes]
        allocate, address_of = self.allocate, self._address_of

        def program(inputs: Sequence[Bytes]) -> Bytes:
            outputs = allocate(plan.output_bytes)
            spaces = [outputs, allocate(plan.scratch_bytes) if plan.scratch_bytes else _NOTHING, *inputs]
            for buffer in plan.zeroed:
                spaces[buffer.space][buffer.offset : buffer.stop] = 0
            addresses = [*map(address_of, spaces), *entry.COUNTERS]
            for run in runs:
                run(spaces, addresses)
            return outputs

        return program

    def _threads_for(self, step: Pass) -> int:
        return max(1, min(self._threads, step.rows * step.width // ELEMENTS_PER_THREAD))

    def _runner(self, step: Pass) -> _Run:
        if step.work != "float32":
            return lambda spaces, _: reference.run_pass(step, [reference.wrap(space) for space in spaces])
        encoded, helpers = encoding.encode(step)[0], range(self._threads_for(step) - 1)
        run_pass, submit = self._run_pass, self._pool.submit

        def together(_: list[Bytes], addresses: list[int]) -> None:
            shared = np.array(addresses)
            futures = [submit(run_pass, encoded, shared, 0) for _ in helpers]
            done = False
            try:
                done = run_pass(encoded, shared, _PATIENCE)
            finally:
                # A helper that has not started has nothing left to do; the rest may still write to the buffers.
                for future in futures:
                    if not future.cancel() and not done:
                        future.result()

        return together if helpers else lambda _, addresses: run_pass(encoded, np.array(addresses), 0)
