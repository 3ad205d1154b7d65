"""Runs a kernel's threads in step. Where they branch apart, those at the earliest instruction go first."""

import numpy as np

from tests.card.ptx.instructions import COLLECTIVE, INSTRUCTIONS
from tests.card.ptx.threads import CardFaultError, Threads

THREADS_AT_ONCE = 8192


def execute(kernel, arguments, blocks, shared_bytes, allocations):
    together = THREADS_AT_ONCE // kernel.threads
    with np.errstate(all="ignore"):
        for first in range(0, blocks, together):
            group = np.arange(first, min(first + together, blocks))
            _Schedule(kernel, Threads(group, kernel.threads, arguments, shared_bytes, allocations)).run()


class _Schedule:
    def __init__(self, kernel, threads):
        self._kernel, self._threads = kernel, threads
        # Both hold, by position in the code, a mask of the threads that are there.
        self._ready = {0: np.ones(threads.count, bool)}
        self._at_barriers = {}

    def run(self):
        while self._ready:
            position = min(self._ready)
            self._run_together(position, self._ready.pop(position))
        if self._at_barriers:
            raise CardFaultError("only part of a block reached a barrier")

    def _resume(self, position, mask):
        if mask.any():
            self._ready[position] = self._ready.get(position, False) | mask

    def _whole_blocks(self, position, mask):
        """The threads whose blocks have all arrived. The rest wait."""
        mask = mask | self._at_barriers.pop(position, False)
        whole = np.repeat(mask.reshape(-1, self._kernel.threads).all(axis=1), self._kernel.threads)
        if (mask & ~whole).any():
            self._at_barriers[position] = mask & ~whole
        return whole

    def _run_together(self, position, mask):
        """Until the threads branch, end, wait, or meet others."""
        threads, is_everyone = self._threads, mask.all()
        while position not in self._ready:
            instruction = self._kernel.code[position]
            if instruction.name in COLLECTIVE and not is_everyone:
                mask = self._whole_blocks(position, mask)
                is_everyone = mask.all()
                if not mask.any():
                    return
            guarded = mask & threads.read(instruction.guard, "pred") if instruction.guard else mask
            if instruction.name in ("bra", "ret"):
                self._resume(position + 1, mask & ~guarded)
                if instruction.name == "bra":
                    self._resume(self._kernel.labels[instruction.operands[0]], guarded)
                return
            if guarded is mask or guarded.any():
                threads.active = None if is_everyone and (guarded is mask or guarded.all()) else guarded
                try:
                    INSTRUCTIONS[instruction.name](threads, instruction)
                except Exception as error:
                    error.add_note(instruction.text)
                    raise
            position += 1
        self._resume(position, mask)
