"""Loads plans for the vector machine, and shares large passes among threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from numba.core.registry import cpu_target

from quantwire_kernels import reference
from quantwire_kernels.backend import Backend, Program
from quantwire_kernels.cpu import encoding, kernel
from quantwire_kernels.plan import Pass, Plan
from quantwire_protocol.tensor import Bytes

ELEMENTS_PER_THREAD = 256 << 10
"""Waking a thread takes about as long as working through this many elements."""
_CACHE_LINE = 64
_NOTHING = np.empty(0, np.uint8)

_Run = Callable[[list[Bytes], np.ndarray], None]


class CpuBackend(Backend):
    name = "cpu"
    operand_dtypes = frozenset({"float32"})

    def __init__(self, threads: int = numba.config.NUMBA_NUM_THREADS) -> None:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            raise RuntimeError("this CPU target lacks the F16C instructions")
        self._run_pass, self._address_of = kernel.build()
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
            addresses = np.array([*map(address_of, spaces), 0])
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

        def alone(_: list[Bytes], addresses: np.ndarray) -> None:
            addresses[-1] = 0
            run_pass(encoded, addresses)

        def together(_: list[Bytes], addresses: np.ndarray) -> None:
            addresses[-1] = 0
            futures = [submit(run_pass, encoded, addresses) for _ in helpers]
            try:
                run_pass(encoded, addresses)
            finally:
                # A helper that has not started has nothing left to do; the rest still write to the buffers.
                for future in futures:
                    if not future.cancel():
                        future.exception()

        return together if helpers else alone
