"""Outputs that appear whole or not at all, and that leave every other file as it was."""

import os
import secrets
import shutil
import signal
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from quantwire_protocol.errors import ArgumentError

ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_OWN_DESCRIPTORS = Path("/proc/self/fd")


def is_same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def were_published_together(first: Path, second: Path) -> bool:
    """One run's outputs share their time of modification, until something else writes to one."""
    return first.is_file() and second.is_file() and first.stat().st_mtime_ns == second.stat().st_mtime_ns


@contextmanager
def _uninterrupted() -> Iterator[None]:
    numbers = ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else []
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _Draft:
    """A link is replaced and never written through, since other names may share what it points to."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self._name = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
        self._replaced = replaced = target.stat() if target.exists() else None
        is_descriptor = any(each.resolve().is_relative_to("/proc") for each in _link_folders(target))
        if is_descriptor or (replaced and not stat.S_ISREG(replaced.st_mode)):
            raise ArgumentError(f"{target} is not a regular file; choose another OUT")
        self.file: BinaryIO = open(self._create(0o600 if replaced else 0o666), "w+b")  # noqa: SIM115

    def _create(self, mode: int) -> int:
        """Without a name where the system allows, so that not even SIGKILL leaves it behind."""
        if _OWN_DESCRIPTORS.is_dir():
            with suppress(OSError):
                return os.open(self.target.parent, os.O_TMPFILE | os.O_RDWR, mode)
        return os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)

    def take_owner(self) -> None:
        own, replaced = os.fstat(self.file.fileno()), self._replaced
        if replaced and (own.st_uid, own.st_gid) != (replaced.st_uid, replaced.st_gid):
            try:
                os.fchown(self.file.fileno(), replaced.st_uid, replaced.st_gid)
            except PermissionError:
                raise ArgumentError(f"replacing {self.target} would change its owner; choose another OUT") from None

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def seal(self, moment: int) -> None:
        if not self._name.exists():
            folder = os.open(_OWN_DESCRIPTORS, os.O_RDONLY)
            try:
                os.link(str(self.file.fileno()), self._name, src_dir_fd=folder)
            finally:
                os.close(folder)
        if self._replaced and self.target.exists():
            shutil.copystat(self.target, self._name)  # Its mode, access lists and other attributes.
        os.utime(self._name, ns=(moment, moment))

    def replace(self) -> None:
        # Hadoop's readers refuse a file that does not match the checksum beside it.
        self.target.with_name(f".{self.target.name}.crc").unlink(missing_ok=True)
        self._name.replace(self.target)

    def discard(self) -> None:
        self._name.unlink(missing_ok=True)
        with suppress(OSError):
            self.file.close()


def _link_folders(path: Path) -> list[Path]:
    """The folder that holds a path, and if it is a link, the folder that it points into."""
    return [path.parent, *([(path.parent / path.readlink()).parent] if path.is_symlink() else [])]


class Drafts:
    def __init__(self, protected: Iterable[Path]) -> None:
        """`protected` are the files that the run reads, and must not replace."""
        self._protected = list(protected)
        self._drafts: list[_Draft] = []
        self._obsolete: list[Path] = []

    def is_protected(self, path: Path) -> bool:
        return any(is_same(path, each) for each in self._protected)

    def open(self, target: Path) -> BinaryIO:
        if self.is_protected(target):
            raise ArgumentError(f"an output would overwrite {target}, which this run reads; choose another OUT")
        try:
            self._drafts.append(draft := _Draft(target))
        except OSError as error:
            raise ArgumentError(f"cannot write {target}: {error.strerror}; choose another OUT") from None
        draft.take_owner()
        return draft.file

    def remove_on_success(self, path: Path) -> None:
        self._obsolete.append(path)

    def publish(self) -> None:
        for draft in self._drafts:
            draft.sync()
        moment = time.time_ns()
        with _uninterrupted():
            for draft in self._drafts:
                draft.seal(moment)
            for draft in reversed(self._drafts):
                draft.replace()
            for path in self._obsolete:
                path.unlink(missing_ok=True)

    def discard(self) -> None:
        for draft in self._drafts:
            draft.discard()
