"""The compiled entry point: threads take shares of a pass from counters until none is left."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import carray, njit, types

from quantwire_kernels import plan
from quantwire_kernels.backends.cpu import crew
from quantwire_kernels.backends.cpu.machine import SLOT
from quantwire_kernels.backends.cpu.records import HEAD, RECORD
from quantwire_kernels.backends.cpu.shares import run_bands, run_tiles
from quantwire_kernels.backends.cpu.simd import (
    add_atomically,
    address_of,
    call_c,
    copy_bytes,
    finish_stores,
    inlined,
    pointer,
)
from quantwire_kernels.backends.cpu.tiles import Workspace

_HEAD_BYTES = HEAD.itemsize
_LAUNCH = np.dtype([(name, np.int64) for name in ("rows", "width", "block", "band_period", "pitch")])
_CALLER: Any = np.int64(0)
"""The first thread. As a literal, it would have `_work` compiled twice."""
_LAUNCH_WORDS = _LAUNCH.itemsize // 8
LEAST_SHARE, MOST_SHARE, SHARES = 16 << 10, 256 << 10, 8
"""The elements that a thread takes at a time. Long shares keep the prefetcher going; many let threads end together."""
PREFETCH_FROM_BYTES = 2 << 20
"""The machine's branches leave the CPU little room to run ahead, so a source beyond the near caches is prefetched."""
STREAM_FROM_BYTES = 12 << 20
"""A result that the last-level cache could not hold beside its source is written past it."""


def launch_words(grid: plan.Grid, addresses: list[int], numbers: Sequence[int]) -> Any:
    """All that changes from call to call."""
    rows, width, block, bands, pitch = grid
    return np.array([rows, width, block, bands.period if bands else 0, pitch, *addresses, *numbers[::-1]])


@inlined
def _size(head: Any, launch: Any, threads: int) -> None:
    rows, width, block, band_period = launch.rows, launch.width, launch.block, launch.band_period
    head.rows, head.width, head.block, head.band_period = rows, width, min(block, width), band_period
    head.pitch = launch.pitch
    head.tile_rows, head.tile_width = min(head.tile_rows, rows), min(head.tile_width, width)
    head.band_rows = min(head.band_rows, band_period)
    height, period = (head.band_rows, band_period) if band_period else (head.tile_rows, rows)
    head.tiles = rows // period * ((period + height - 1) // height) * ((width + head.tile_width - 1) // head.tile_width)
    share = min(max(rows * width // (SHARES * threads), LEAST_SHARE), MOST_SHARE)
    head.tiles_per_share = max(1, share // (height * head.tile_width))
    head.prefetches = rows * width * head.source_bits // 8 >= PREFETCH_FROM_BYTES
    head.streams = rows * width * head.sink_bits // 8 >= STREAM_FROM_BYTES
    head.odd_nibble = head.sink_bits == 4 and rows * width % 2 == 1


@njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)  # type: ignore[untyped-decorator]
def _work(encoded: int, words: int, word_count: int, mailbox: int, thread: int, threads: int) -> bool:
    """Takes shares from this thread's part, which it is likeliest to have cached, and then from the others'.

    Without memory for a workspace, it takes none and returns False.
    """
    size = carray(pointer(encoded, HEAD), 1)[0].workspace_bytes
    memory = call_c("malloc", (_HEAD_BYTES + 64 + size,))
    if not memory:
        return False
    copy_bytes(memory, encoded, _HEAD_BYTES)
    head = carray(pointer(memory, HEAD), 1)[0]
    _size(head, carray(pointer(words, _LAUNCH), 1)[0], threads)
    records = carray(pointer(encoded + _HEAD_BYTES, RECORD), head.records)
    spaces = carray(pointer(words + 8 * _LAUNCH_WORDS, np.int64), word_count - _LAUNCH_WORDS)
    base = (memory + _HEAD_BYTES + 63) & -64
    workspace = Workspace(
        base + head.staging_at,
        base + head.spare_at,
        base + head.held_at,
        base + head.operands_at,
        base + head.gathered_at,
        base,
    )
    stats = carray(pointer(base + head.stats_at, np.float32), (2, head.groups))
    slots = carray(pointer(base + head.slots_at, SLOT), head.records)
    laid_out = carray(pointer(base + head.laid_out_at, np.int64), head.buffers)
    for buffer in range(head.buffers):
        laid_out[buffer] = -1
    for turn in range(threads):
        part = (thread + turn) % threads
        start, last = head.tiles * part // threads, head.tiles * (part + 1) // threads
        first, stop = start, last
        while True:
            if threads > 1:
                start = first + add_atomically(crew.taken_by(mailbox, part), head.tiles_per_share)
                stop = min(start + head.tiles_per_share, last)
            if start >= last:
                break
            if head.band_rows:
                run_bands(head, records, slots, spaces, workspace, stats, laid_out, start, stop)
            else:
                run_tiles(head, records, slots, spaces, workspace, stats, laid_out, start, stop)
            start = stop
    finish_stores()
    call_c("free", (memory,))
    return True


def _entry_point(digest: str) -> Any:
    def enter(encoded: Any, words: Any, mailbox: int, threads: int, wakes: bool) -> int:
        """Runs a pass on up to so many threads. With a negative number, it is that helper, for ever.

        One function does both, since each one that is cached holds a copy of all the kernels.
        """
        job = crew.job_of(mailbox)
        if threads < 0:
            crew.hold_lock(mailbox, -threads)
            post = 0
            while post >= 0:  # Numba needs a loop to have a way out.
                post = crew.join_job(mailbox, -threads, post)
                if -threads < job[3]:
                    _work(job[0], job[1], job[2], mailbox, -threads, job[3])
                crew.leave_job(mailbox)
        threads = threads if threads > 1 and crew.claim(mailbox) else 1
        if threads > 1:
            job[0], job[1], job[2], job[3] = address_of(encoded), address_of(words), len(words), threads
            crew.open_job(mailbox, threads, wakes)
        has_run = _work(address_of(encoded), address_of(words), len(words), mailbox, _CALLER, threads)
        if threads > 1:
            crew.close_job(mailbox)
        if not has_run:
            raise MemoryError("cannot allocate memory for a kernel's workspace")
        return len(digest) + len(encoded) + len(words)  # A use of each: Numba keys on, and keeps, what is used.

    return enter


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


@cache
def build() -> tuple[Any, Any]:
    """Compiles, or loads from Numba's cache, `enter` and a quick way to an array's address."""
    # Numba notices a change to this file alone, but its cache key covers what a function closes over.
    package = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in [*sorted(package.glob("*.py")), Path(plan.__file__)])
    data = types.Array(types.uint8, 1, "C", readonly=True)
    enter = _cached(
        _entry_point(hashlib.sha256(sources).hexdigest()),
        (data, types.int64[::1], types.int64, types.int64, types.boolean),
    )
    return enter, _cached(_address_of, (data,))


def _address_of(data: Any) -> Any:
    return address_of(data)
