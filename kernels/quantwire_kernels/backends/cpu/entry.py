"""The compiled entry point: threads take shares of a pass from a counter until none is left."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, njit, types

from quantwire_kernels import plan
from quantwire_kernels.backends.cpu.encoding import HEAD, RECORD
from quantwire_kernels.backends.cpu.machine import SLOT
from quantwire_kernels.backends.cpu.simd import add_atomically, address_of, copy_bytes, finish_stores, inlined, pointer
from quantwire_kernels.backends.cpu.tiles import Workspace, run_bands, run_tiles

_HEAD_BYTES = HEAD.itemsize
_LAUNCH = np.dtype([(name, np.int64) for name in ("taken", "done", "rows", "width", "block", "band_period")])
_LAUNCH_WORDS = _LAUNCH.itemsize // 8
LEAST_SHARE, MOST_SHARE, SHARES = 64 << 10, 256 << 10, 16
"""The elements that a thread takes at a time. Long shares keep the prefetcher going; many let threads end together."""
PREFETCH_FROM_BYTES = 2 << 20
"""The machine's branches leave the CPU little room to run ahead, so a source beyond the near caches is prefetched."""
STREAM_FROM_BYTES = 12 << 20
"""A result that the last-level cache could not hold beside its source is written past it."""


def launch_words(grid: plan.Grid, addresses: list[int], numbers: Sequence[int]) -> Any:
    """All that changes from call to call. The threads of one share its two counters of tiles."""
    rows, width, block, bands = grid
    return np.array([0, 0, rows, width, block, bands.period if bands else 0, *addresses, *numbers[::-1]])


@inlined
def _size(head: Any, rows: int, width: int, block: int, band_period: int) -> None:
    head.rows, head.width, head.block, head.band_period = rows, width, min(block, width), band_period
    head.tile_rows, head.tile_width = min(head.tile_rows, rows), min(head.tile_width, width)
    head.band_rows = min(head.band_rows, band_period)
    height, period = (head.band_rows, band_period) if band_period else (head.tile_rows, rows)
    head.tiles = rows // period * ((period + height - 1) // height) * ((width + head.tile_width - 1) // head.tile_width)
    share = min(max(rows * width // SHARES, LEAST_SHARE), MOST_SHARE)
    head.tiles_per_share = max(1, share // (height * head.tile_width))
    head.prefetches = rows * width * head.source_bits // 8 >= PREFETCH_FROM_BYTES
    head.streams = rows * width * head.sink_bits // 8 >= STREAM_FROM_BYTES
    head.odd_nibble = rows * width * head.sink_bits % 8


def _entry_point(digest: str) -> Any:
    def run_pass(encoded: Any, words: Any, patience: int) -> bool:
        """Returns whether the whole pass is done, after checking on the other threads `patience` times."""
        size = carray(pointer(address_of(encoded), HEAD), 1)[0].workspace_bytes
        memory = np.empty(_HEAD_BYTES + 64 + size, np.uint8)
        copy_bytes(address_of(memory), address_of(encoded), _HEAD_BYTES)
        head = carray(pointer(address_of(memory), HEAD), 1)[0]
        launch = carray(pointer(address_of(words), _LAUNCH), 1)[0]
        _size(head, launch.rows, launch.width, launch.block, launch.band_period)
        records = carray(pointer(address_of(encoded) + _HEAD_BYTES, RECORD), head.records)
        spaces = words[_LAUNCH_WORDS:]
        base = (address_of(memory) + _HEAD_BYTES + 63) & -64
        workspace = Workspace(
            base + head.staging_at, base + head.spare_at, base + head.held_at, base + head.operands_at
        )
        stats = carray(pointer(base + head.stats_at, np.float32), (2, head.groups))
        slots = carray(pointer(base + head.slots_at, SLOT), head.records)
        laid_out = carray(pointer(base + head.laid_out_at, np.int64), head.buffers)
        laid_out[:] = -1
        taken = address_of(words)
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
        tiles = head.tiles
        memory[0] = len(digest)  # A use of each: Numba frees an array at its last, and keys on what is used.
        done = add_atomically(taken + 8, mine) + mine
        while done < tiles and patience:
            done, patience = add_atomically(taken + 8, 0), patience - 1
        return bool(done == tiles)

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
