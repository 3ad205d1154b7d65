"""Tunes glibc's malloc. Faulting in a fresh buffer costs more than any op, so freed ones are kept for reuse."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(up_to: int) -> None:
    if _libc:
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, min(up_to, 2**31 - 1))


def return_freed_memory() -> None:
    if _libc:
        _libc.malloc_trim(0)
