"""What every file type shares: the arguments, overlapping calls, progress, and outputs that appear whole."""

import os
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rich.progress import Progress, TaskID

from quantwire.client import Client
from quantwire_protocol.errors import ArgumentError

T = TypeVar("T")
R = TypeVar("R")
PIECE_BYTES = 16 << 20
CALLS_IN_FLIGHT = 2


@dataclass
class Job:
    client: Client
    op: str
    source: Path
    target: Path
    column: str | None
    arguments: dict[str, Any]
    pipeline_grain: int | None
    """If the op is a pipeline, the multiple of rows that its input may be cut at."""
    progress: Progress
    task: TaskID
    rows: int = 0
    notes: list[str] = field(default_factory=list)
    _drafts: dict[Path, Path] = field(default_factory=dict)

    def advance(self, rows: int, fraction: float) -> None:
        self.rows += rows
        self.progress.advance(self.task, fraction)

    def draft(self, target: Path) -> Path:
        """A hidden file that becomes `target` once the whole job has succeeded."""
        if target != self.target and target.exists() and target.samefile(self.source):
            raise ArgumentError(f"a further output would overwrite {self.source}; choose another OUT")
        target = target.resolve()
        self._drafts[target] = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
        try:
            # What is replaced keeps its permissions.
            self._drafts[target].touch(target.stat().st_mode & 0o777 | 0o200 if target.exists() else 0o666, False)
        except OSError as error:
            raise ArgumentError(f"cannot write {target}: {error.strerror}; choose another OUT") from None
        return self._drafts[target]

    def publish(self) -> None:
        for target, draft in reversed(self._drafts.items()):
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)

    def discard(self) -> None:
        for draft in self._drafts.values():
            draft.unlink(missing_ok=True)


def overlapped(call: Callable[[T], R], pieces: Iterable[T]) -> Iterator[R]:
    """Results in order. The caller reads and writes while calls are out."""
    pool = ThreadPoolExecutor(CALLS_IN_FLIGHT)
    pending: deque[Future[R]] = deque()
    try:
        for piece in pieces:
            pending.append(pool.submit(call, piece))
            if len(pending) > CALLS_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
