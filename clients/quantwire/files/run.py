"""What every kind of file shares: the arguments and progress."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from quantwire.files.drafts import Drafts
from quantwire.files.summaries import Summaries
from quantwire.transports.base import Transport

PIECE_BYTES = 16 << 20


@dataclass
class FileRun:
    transport: Transport
    op: str
    source: Path
    target: Path
    columns: list[str]
    arguments: dict[str, Any]
    drafts: Drafts
    on_progress: Callable[[float], None]
    summaries: Summaries | None = None
    """Where the outputs go if the op sums up its rows. Nothing of the source's kind is written then."""
    opened: BinaryIO | None = None
    """For a part of a folder: the file to write."""
    folder_schemas: Callable[[], Iterable[pa.Schema]] = tuple
    """For a part of a folder: those of all the parts."""
    share: float = 1
    """Of the whole job."""
    rows: int = 0
    source_bytes: int = 0
    notes: list[str] = field(default_factory=list)

    def advance(self, rows: int, fraction: float) -> None:
        self.rows += rows
        self.on_progress(fraction * self.share)
