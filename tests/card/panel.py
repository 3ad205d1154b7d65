"""The card's counts and switches. With SIMULATED_PANEL they lie in that file, for another process to use."""

import ctypes
import mmap
import os
from collections import Counter
from contextlib import contextmanager

COUNTS = ("uploads", "launches", "downloads", "synchronisations", "loads", "unloads", "double_unloads")
GAUGES = (
    "most_busy_streams",  # The most streams that have had work queued at once.
    "pinned_bytes",
)
SWITCHES = (
    "is_dead",  # As after an illegal access: every CUDA call fails from then on.
    "is_full",  # Allocations on the card fail.
    "is_free",  # Kernels and copies do nothing, which leaves the host's work to be timed.
    "stalls_from_bytes",  # While set, a copy of this size or more does not finish.
)


class Panel(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in (*COUNTS, *GAUGES, *SWITCHES)]

    @classmethod
    def in_file(cls, path):
        with open(path, "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    @contextmanager
    def counting(self):
        """Gives a Counter that afterwards holds what happened in between."""
        before, counted = {name: getattr(self, name) for name in COUNTS}, Counter()
        yield counted
        counted.update({name: getattr(self, name) - before[name] for name in COUNTS})

    @contextmanager
    def switched(self, **switches):
        for name, value in switches.items():
            setattr(self, name, value)
        try:
            yield
        finally:
            for name in switches:
                setattr(self, name, 0)


panel = Panel.in_file(os.environ["SIMULATED_PANEL"]) if os.getenv("SIMULATED_PANEL") else Panel()
