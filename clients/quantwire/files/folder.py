"""A folder of Parquet parts, as Spark, Hive, DuckDB or pyarrow writes one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from quantwire_protocol.errors import ArgumentError

_PARQUET_SUFFIXES, _PARQUET_MAGIC = (".parquet", ".pq"), b"PAR1"
_STALE_SUMMARIES = ("_metadata", "_common_metadata")
_UNFINISHED = "_temporary"
# These list which parts count, with sizes that new parts would not have. The others may hold deleted rows.
_LOGS = {"_delta_log": "a Delta table", ".hoodie": "a Hudi table", "_spark_metadata": "a Spark stream's output"}


@dataclass
class Listing:
    """Paths within the folder."""

    folders: list[Path] = field(default_factory=list)
    parts: list[Path] = field(default_factory=list)
    copied: list[Path] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    """Besides checksums."""


def _is_hidden(path: Path) -> bool:
    """As Spark sees it: `_year=2024` is a partition."""
    return any(name.startswith(".") or (name.startswith("_") and "=" not in name) for name in path.parts)


def _is_part(path: Path) -> bool:
    """Hive's parts have no suffix, and readers pass over empty files."""
    with path.open("rb") as file:
        start = file.read(len(_PARQUET_MAGIC))
    return bool(start) and (start == _PARQUET_MAGIC or path.suffix.lower() in _PARQUET_SUFFIXES)


def _list_into(listing: Listing, root: Path, within: Path, above: tuple[Path, ...]) -> None:
    if (real := (root / within).resolve()) in above:
        raise ArgumentError(f"{root / within} links to a folder that holds it")
    for path in sorted((root / within).iterdir()):
        name = within / path.name
        if kind := _LOGS.get(path.name, "an Iceberg table" if path.name.endswith(".metadata.json") else None):
            raise ArgumentError(f"{root} is {kind}, whose log says which parts count; export it as plain Parquet first")
        if path.name in (_UNFINISHED, *_STALE_SUMMARIES):
            listing.left_out.append(name)
        elif path.is_dir():
            listing.folders.append(name)
            _list_into(listing, root, name, (*above, real))
        elif not path.is_file():
            raise ArgumentError(f"{path} is not a regular file, or is a link to nothing")
        elif not (path.name.startswith(".") and path.suffix == ".crc"):
            (listing.parts if not _is_hidden(name) and _is_part(path) else listing.copied).append(name)


def list_folder(root: Path) -> Listing:
    _list_into(listing := Listing(), root, Path(), ())
    if not listing.parts:
        raise ArgumentError(f"{root} holds no Parquet part")
    return listing


def require_new_folder(source: Path, target: Path) -> None:
    is_empty_folder = target.is_dir() and not target.is_symlink() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder:
        raise ArgumentError(f"{target} exists; for a folder, OUT must be new")
    if target.resolve() == Path.cwd():
        raise ArgumentError(f"{target} is the current folder, which OUT would replace; name a new folder")
    if target.resolve().is_relative_to(source.resolve()):
        raise ArgumentError(f"{target} lies within {source}, and would become part of it; choose another OUT")


class FolderDraft:
    """Under a name that readers pass over, until all of it is written."""

    def __init__(self, target: Path) -> None:
        self._target = target.resolve()
        self.path = self._target.with_name(f".{self._target.name[:100]}.{secrets.token_hex(4)}.part")

    @contextmanager
    def open(self, name: Path) -> Iterator[BinaryIO]:
        with (self.path / name).open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def copy(self, folder: Path, names: list[Path]) -> None:
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("rb") as source, self.open(name) as copy:
                shutil.copyfileobj(source, copy)

    def __enter__(self) -> "FolderDraft":
        try:
            self.path.mkdir()
        except OSError as error:
            raise ArgumentError(f"cannot write {self._target}: {error.strerror}; choose another OUT") from None
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                if self._target.is_dir():
                    shutil.copymode(self._target, self.path)
                self.path.rename(self._target)  # It replaces nothing but an empty folder.
        finally:
            shutil.rmtree(self.path, ignore_errors=True)
