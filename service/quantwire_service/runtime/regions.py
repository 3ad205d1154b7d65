"""Shared memory that callers have registered."""

import mmap
import os
import re
import resource
import stat
import time
from contextlib import suppress

import numpy as np

from quantwire_protocol import segments
from quantwire_protocol.codecs.windows import Regions, Window
from quantwire_protocol.errors import ArgumentError, TooLargeError, show
from quantwire_protocol.tensor import Bytes

MAX_REGIONS = 4096
ORPHAN_SECONDS = 10
"""A region whose segment has lost its name is dropped once it has gone unused for this long."""
_KEY = re.compile(r"/?(?!\.\.?$)([^/\0]{1,255})")


class Region:
    def __init__(self, key: str, offset: int, size: int) -> None:
        """It may take a while, since it allocates and maps every page."""
        if not (named := _KEY.fullmatch(key)):
            raise ArgumentError(f"the key is {show(key)}; expected the name of a segment, such as /input")
        self.key, self.offset, self.size = key, offset, size
        self.is_the_sdks = named[1].startswith(segments.PREFIX)
        self._path, self.used_at = segments.FOLDER / named[1], time.monotonic()
        try:
            self._map()
        except OSError as error:
            raise ArgumentError(f"the server cannot open the segment {show(key)}: {error.strerror}") from None

    def _map(self) -> None:
        descriptor = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status, stop = os.fstat(descriptor), self.offset + self.size
            if not stat.S_ISREG(status.st_mode) or stop > status.st_size:
                raise ArgumentError(f"the region ends at byte {stop}, and {show(self.key)} has {status.st_size}")
            # Touching a page that a full tmpfs cannot give would end the process.
            os.posix_fallocate(descriptor, self.offset, self.size)
            start = self.offset - self.offset % mmap.ALLOCATIONGRANULARITY
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            self._mapping = mmap.mmap(descriptor, stop - start, flags, offset=start)
        finally:
            os.close(descriptor)
        self.file = status.st_ino
        self._data = np.frombuffer(self._mapping, np.uint8, self.size, self.offset - start)

    def view(self, window: Window) -> Bytes:
        name, start, stop = window.region, window.offset, window.offset + window.size
        if stop > self.size:
            raise ArgumentError(f"bytes {start} to {stop} lie outside the {self.size} of the region {show(name)}")
        if self._mapping.size() < self.offset + self.size:  # Touching what is gone would end the process.
            raise ArgumentError(f"the segment of the region {show(name)} has shrunk; register it again")
        self.used_at = time.monotonic()
        return self._data[start:stop]

    def is_abandoned(self) -> bool:
        with suppress(OSError):
            if self._path.lstat().st_ino == self.file:
                return False
        # Other clients may remove the name at once, and go on using the memory.
        return self.is_the_sdks or time.monotonic() - self.used_at > ORPHAN_SECONDS


class CallersRegions(Regions):
    def __init__(self) -> None:
        self.by_name: dict[str, Region] = {}

    def find(self, name: str) -> Region:
        if (region := self.by_name.get(name)) is None:
            raise ArgumentError(f"{show(name)} {segments.UNKNOWN_REGION}")
        return region

    def view(self, window: Window) -> Bytes:
        return self.find(window.region).view(window)

    def _place(self, window: Window) -> tuple[int, int]:
        region = self.find(window.region)
        return region.file, region.offset + window.offset


class SharedMemory:
    """Each API key has regions of its own. A dropped one stays mapped until the calls that use it have ended."""

    def __init__(self) -> None:
        self._callers: dict[bytes, CallersRegions] = {}
        # Each region keeps a file open, and connections need theirs too.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._limit = min(MAX_REGIONS, most_files // 2)

    def of(self, caller: bytes) -> CallersRegions:
        return self._callers.get(caller) or self._callers.setdefault(caller, CallersRegions())

    def regions(self) -> list[Region]:
        return [region for caller in list(self._callers.values()) for region in list(caller.by_name.values())]

    def add(self, caller: bytes, name: str, region: Region) -> None:
        by_name = self.of(caller).by_name
        if name in by_name and not (region.is_the_sdks and by_name[name].key == region.key):
            raise ArgumentError(f"the region {show(name)} is already registered; unregister it first")
        if name not in by_name and len(self.regions()) >= self._limit:
            raise TooLargeError(f"the server holds {self._limit} regions, which is its limit; unregister some")
        by_name[name] = region

    def abandoned(self) -> set[Region]:
        """For a thread of its own, since it asks the file system about each."""
        segments.remove_abandoned()
        return {region for region in self.regions() if region.is_abandoned()}

    def drop(self, regions: set[Region]) -> None:
        for caller in self._callers.values():
            caller.by_name = {name: region for name, region in caller.by_name.items() if region not in regions}
