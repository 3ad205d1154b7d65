"""The compiled entry point: threads take shares of a pass from a counter until none is left."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, njit, types

from quantwire_kernels import plan
from quantwire_kernels.backends.cpu.encoding import HEAD, RECORD
from quantwire_kernels.backends.cpu.machine import SLOT
from quantwire_kernels.backends.cpu.simd import add_atomically, address_of, finish_stores, pointer
from quantwire_kernels.backends.cpu.tiles import Workspace, run_bands, run_tiles

_HEAD_BYTES = HEAD.itemsize
COUNTERS = (0, 0)
"""These follow the addresses of a plan's spaces: the tiles taken, and the tiles done."""


def _entry_point(digest: str) -> Any:
    def run_pass(encoded: Any, spaces: Any, patience: int) -> bool:
        """Returns whether the whole pass is done, after checking on the other threads `patience` times."""
        head = carray(pointer(address_of(encoded), HEAD), 1)[0]
        records = carray(pointer(address_of(encoded) + _HEAD_BYTES, RECORD), head.records)
        memory = np.empty(64 + head.workspace_bytes, np.uint8)
        base = (address_of(memory) + 63) & -64
        workspace = Workspace(
            base + head.staging_at, base + head.spare_at, base + head.held_at, base + head.operands_at
        )
        stats = carray(pointer(base + head.stats_at, np.float32), (2, head.groups))
        slots = carray(pointer(base + head.slots_at, SLOT), head.records)
        laid_out = carray(pointer(base + head.laid_out_at, np.int64), head.buffers)
        laid_out[:] = -1
        taken = address_of(spaces) + 8 * (len(spaces) - 2)
        mine = 0
        while True:
            start = add_atomically(taken, head.tiles_per_share)
            if start >= head.tiles:
                break
            stop = min(start + head.tiles_per_share, head.tiles)
            if head.band_rows:
                run_bands(head, records, slots, spaces, workspace, stats, laid_out, start, stop)
            else:
                run_tiles(head, records, slots, spaces, workspace, stats, laid_out, start, stop)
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
    try:
        dispatcher.compile(signature)
    except Exception:
        if not dispatcher.signatures:  # Otherwise only saving it failed, as on a full disk.
            return _compiled_afresh(dispatcher, function, signature)
    dispatcher.disable_compile()
    return dispatcher


def _compiled_afresh(dispatcher: Any, function: Any, signature: Any) -> Any:
    """For a damaged cache. This mends it, if the disk allows."""
    with suppress(OSError):
        dispatcher.recompile()  # Empties the cache's index.
        dispatcher.compile(signature)
    return dispatcher if dispatcher.signatures else njit(signature, nogil=True, error_model="numpy")(function)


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
