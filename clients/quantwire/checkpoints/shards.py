"""Writes the target's files. Every tensor's place is known beforehand, so no piece waits in memory or is moved."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

from quantwire.checkpoints.folder import INDEX
from quantwire.files.folder import FolderDraft
from quantwire_protocol import safetensors
from quantwire_protocol.tensor import Bytes

Entries = Mapping[str, safetensors.Entry]
_CACHED_BYTES = 8 << 20


def as_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


class Shard:
    def __init__(self, file: BinaryIO, entries: Entries, metadata: Mapping[str, str]) -> None:
        self._file, entries = file, safetensors.aligned(entries)
        header = safetensors.write_header(entries, {**metadata, "format": "pt"})
        *starts, _ = bounds = list(
            accumulate((each.stop - each.start for each in entries.values()), initial=len(header))
        )
        self._next, self._stops = (dict(zip(entries, each, strict=True)) for each in (starts, bounds[1:]))
        self._cached = file.write(header)

    def append(self, name: str, data: Bytes) -> None:
        self._file.seek(self._next[name])
        self._next[name] += self._file.write(data.data)
        self._cached += len(data)
        if self._cached >= _CACHED_BYTES and sys.platform == "linux":
            # This starts the disk on what is new, and frees what it has taken: the same few pages serve throughout.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._cached = 0

    @property
    def is_whole(self) -> bool:
        return self._next == self._stops


@contextmanager
def writing_shard(draft: FolderDraft, name: str, entries: Entries, metadata: Mapping[str, str]) -> Iterator[Shard]:
    with draft.open(Path(name)) as file:
        yield (shard := Shard(file, entries, metadata))
        if not shard.is_whole:
            raise AssertionError(f"the tensors of {name} are not of the sizes in its header")


def write_file(draft: FolderDraft, name: Path, content: bytes) -> None:
    (draft.path / name).parent.mkdir(parents=True, exist_ok=True)
    with draft.open(name) as file:
        file.write(content)


def write_index(draft: FolderDraft, shards: Mapping[str, Entries]) -> None:
    size = sum(each.stop - each.start for entries in shards.values() for each in entries.values())
    places = dict(sorted((name, shard) for shard, entries in shards.items() for name in entries))
    write_file(draft, Path(INDEX), as_json({"metadata": {"total_size": size}, "weight_map": places}))
