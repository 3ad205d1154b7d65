"""Threads that help with one pass at a time. They live in compiled code, so that neither side needs the GIL.

Waking a thread takes as long as a mid-sized pass does. So a helper watches for the next pass for a moment, giving
way to any other thread that wants its core, and only then sleeps.
"""

import ctypes
from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.simd import add_atomically, call_c, inlined, load_atomically, pointer

_LINE = 128
# A mailbox's words, each on a cache line of its own, and then a line for each thread.
_OWNERS, _POSTS, _ACTIVE, _JOB, _FIRST_THREAD = range(0, 5 * _LINE, _LINE)
_TAKEN, _IS_ASLEEP, _LOCK = 0, 8, 16
_WATCHES = 400
"""About 0.1 ms."""


def new_mailbox(threads: int) -> np.ndarray:
    mailbox = np.zeros((_FIRST_THREAD + threads * _LINE) // 8, np.int64)
    allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    for thread in range(1, threads):
        mailbox[(_FIRST_THREAD + thread * _LINE + _LOCK) // 8] = allocate_lock()
    return mailbox


@inlined
def taken_by(mailbox: int, thread: int) -> int:
    """The address of the count of tiles that have been taken from this thread's part."""
    return mailbox + _FIRST_THREAD + thread * _LINE + _TAKEN


@inlined
def job_of(mailbox: int) -> Any:
    return pointer(mailbox + _JOB, np.int64)


@inlined
def claim(mailbox: int) -> bool:
    """False if another caller has the helpers."""
    if add_atomically(mailbox + _OWNERS, 1):
        add_atomically(mailbox + _OWNERS, -1)
        return False
    return True


@inlined
def open_job(mailbox: int, threads: int, wakes: bool) -> None:
    """A job is open while the count of posts is odd."""
    for thread in range(threads):
        pointer(taken_by(mailbox, thread), np.int64)[0] = 0
    add_atomically(mailbox + _POSTS, 1)
    for thread in range(1, threads if wakes else 0):
        line = mailbox + _FIRST_THREAD + thread * _LINE
        if load_atomically(line + _IS_ASLEEP):
            add_atomically(line + _IS_ASLEEP, -1)
            call_c("PyThread_release_lock", (load_atomically(line + _LOCK),))


@inlined
def close_job(mailbox: int) -> None:
    """Once this returns, no helper touches the job's memory."""
    add_atomically(mailbox + _POSTS, 1)
    while load_atomically(mailbox + _ACTIVE):
        call_c("sched_yield", ())
    add_atomically(mailbox + _OWNERS, -1)


@inlined
def join_job(mailbox: int, thread: int, last: int) -> int:
    """Waits for a job other than `last`, and returns its post. One that opens as this falls asleep is missed."""
    line, watches = mailbox + _FIRST_THREAD + thread * _LINE, _WATCHES
    while True:
        post = load_atomically(mailbox + _POSTS)
        if post & 1 and post != last:
            add_atomically(mailbox + _ACTIVE, 1)
            if load_atomically(mailbox + _POSTS) == post:
                return post  # type: ignore[no-any-return]
            leave_job(mailbox)
        elif watches:
            call_c("sched_yield", ())
            watches -= 1
        else:
            add_atomically(line + _IS_ASLEEP, 1)
            hold_lock(mailbox, thread)
            watches = _WATCHES


@inlined
def leave_job(mailbox: int) -> None:
    add_atomically(mailbox + _ACTIVE, -1)


@inlined
def hold_lock(mailbox: int, thread: int) -> None:
    """A helper holds its lock while awake, and sleeps by asking for it again."""
    call_c("PyThread_acquire_lock", (load_atomically(mailbox + _FIRST_THREAD + thread * _LINE + _LOCK), 1))
