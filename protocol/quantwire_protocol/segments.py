"""The files in which the SDK shares memory with a server on its host.

Their owner holds a lock on each for as long as it lives, so anyone can tell those that a killed process left.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

FOLDER = Path("/dev/shm")
PREFIX = "quantwire-"
UNKNOWN_REGION = "is not a registered region"
"""In a refusal, these words tell the SDK to register again."""


def remove_abandoned() -> None:
    for path in FOLDER.glob(f"{PREFIX}*"):
        with suppress(OSError):  # It is locked, gone or another user's.
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if os.fstat(descriptor).st_size:  # A new one is locked before it is given a size.
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
            finally:
                os.close(descriptor)
