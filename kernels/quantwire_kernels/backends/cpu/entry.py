"""The compiled entry point: threads take shares of a pass from a counter until none is left."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, njit, types

from quantwire_kernels import plan
from quantwire_kernels.backends.cpu.encoding import HEAD, SPARE, STEP
from quantwire_kernels.backends.cpu.machine import SLOT
from quantwire_kernels.backends.cpu.simd import add_atomically, address_of, finish_stores, pointer
from quantwire_kernels.backends.cpu.tiles import STAGE_BYTES, Workspace, run_tiles

_HEAD_BYTES, _SLOT_BYTES = HEAD.itemsize, SLOT.itemsize
COUNTERS = (0, 0)
"""These follow the addresses of a plan's spaces: the tiles taken, and the tiles done."""


def _entry_point(digest: str) -> Any:
    def run_pass(encoded: Any, spaces: Any, patience: int) -> bool:
        """Returns whether the whole pass is done, after checking on the other threads `patience` times."""
        head = carray(pointer(address_of(encoded), HEAD), 1)[0]
        steps = carray(pointer(address_of(encoded) + _HEAD_BYTES, STEP), head.steps)
        floats = 3 * STAGE_BYTES // 4 + 2 * head.groups + SPARE + head.held + head.buffers * head.piece
        memory = np.empty(64 + 4 * floats + _SLOT_BYTES * head.steps + 8 * head.buffers, np.uint8)
        base = (address_of(memory) + 63) & -64
        stats = carray(pointer(base + 3 * STAGE_BYTES, np.float32), (2, head.groups))
        spare = base + 3 * STAGE_BYTES + 8 * head.groups
        workspace = Workspace(base, spare, spare + 4 * SPARE, spare + 4 * (SPARE + head.held))
        slots = carray(pointer(base + 4 * floats, SLOT), head.steps)
        laid_out = carray(pointer(base + 4 * floats + _SLOT_BYTES * head.steps, np.int64), head.buffers)
        laid_out[:] = -1
        taken = address_of(spaces) + 8 * (len(spaces) - 2)
        mine = 0
        while True:
            start = add_atomically(taken, head.tiles_per_share)
            if start >= head.tiles:
                break
            stop = min(start + head.tiles_per_share, head.tiles)
            run_tiles(head, steps, slots, spaces, workspace, stats, laid_out, start, stop)
            mine += stop - start
        finish_stores()
        memory[0] = len(digest)  # A use of each: Numba frees an array at its last, and keys on what is used.
        done = add_atomically(taken + 8, mine) + mine
        while done < head.tiles and patience:
            done, patience = add_atomically(taken + 8, 0), patience - 1
        return bool(done == head.tiles)

    return run_pass


def _cached(function: Any, signature: Any) -> Any:
    dispatcher = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # No folder is writable, so every start compiles.
        dispatcher.enable_caching()
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def build() -> tuple[Any, Any]:
    """Compiles, or loads from Numba's cache, `run_pass` and a quick way to an array's address."""
    # Numba notices a change to this file alone, but its cache key covers what a function closes over.
    package = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in [*sorted(package.glob("*.py")), Path(plan.__file__)])
    data = types.Array(types.uint8, 1, "C", readonly=True)
    run_pass = _cached(_entry_point(hashlib.sha256(sources).hexdigest()), (data, types.int64[::1], types.int64))
    return run_pass, _cached(_address_of, (data,))


def _address_of(data: Any) -> Any:
    return address_of(data)
