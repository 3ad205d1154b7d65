"""Chooses how to read a file or a folder, and publishes the outputs if all goes well."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from quantwire.files.arrow import apply_arrow
from quantwire.files.drafts import Drafts, is_same
from quantwire.files.folder import FolderDraft, list_folder, require_new_folder
from quantwire.files.npy import apply_npy
from quantwire.files.parquet import apply_parquet
from quantwire.files.run import FileRun
from quantwire.files.safetensors import apply_safetensors
from quantwire.files.settings import Settings
from quantwire.files.summaries import Summaries
from quantwire.transports.base import Transport
from quantwire_protocol.errors import ArgumentError, QuantwireError, show

_SUMMARIES = ".safetensors"
_KINDS = {
    **dict.fromkeys((".parquet", ".pq"), apply_parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), apply_arrow),
    ".npy": apply_npy,
    ".safetensors": apply_safetensors,
}


def require_known(source: Path) -> None:
    source.stat()
    if not source.is_dir() and source.suffix.lower() not in _KINDS:
        raise ArgumentError(
            f"cannot tell what {source} holds; expected a folder, or a name that ends in {', '.join(_KINDS)}"
        )


def _require_target(run: FileRun) -> None:
    source, target = run.source, run.target
    if run.summaries:
        if target.suffix.lower() != _SUMMARIES or target.is_dir():
            raise ArgumentError(f"OUT is {target}; {run.op} sums up IN, so expected a {_SUMMARIES} file")
        if source.is_dir() and target.resolve().is_relative_to(source.resolve()) and target.name[0] not in "._":
            raise ArgumentError(f"readers of {source} would take {target} for a part; start its name with _")
    elif source.is_dir():
        require_new_folder(source, target)
    elif target.is_dir() or _KINDS.get(target.suffix.lower(), stream := _KINDS[source.suffix.lower()]) is not stream:
        raise ArgumentError(f"OUT is {target}; expected a file of IN's kind, {source.suffix}")


def _stream(run: FileRun, stream: Callable[[FileRun], None], kind: str) -> None:
    run.source_bytes += run.source.stat().st_size
    try:
        stream(run)
    except pa.ArrowException as error:
        raise ArgumentError(
            f"cannot convert {run.source}; check that it is a whole {kind} file of known types: {error}"
        ) from None


def _apply_folder(run: FileRun) -> None:
    listing = list_folder(run.source)
    sizes = {name: (run.source / name).stat().st_size for name in listing.parts}
    total = sum(sizes.values())
    run.folder_schemas = lambda: (pq.read_schema(run.source / name) for name in listing.parts)
    with ExitStack() as stack:
        draft = None if run.summaries else stack.enter_context(FolderDraft(run.target))
        if draft:
            for name in listing.folders:
                (draft.path / name).mkdir()
        for name, size in sizes.items():
            with ExitStack() as one:
                part = replace(run, source=run.source / name, rows=0, source_bytes=0, share=size / total)
                part.opened = one.enter_context(draft.open(name)) if draft else None
                try:
                    _stream(part, apply_parquet, "Parquet")
                except QuantwireError as error:
                    raise error.within(str(part.source)) from None
            run.rows, run.source_bytes = run.rows + part.rows, run.source_bytes + size
        if draft:
            draft.copy(run.source, listing.copied)
            run.notes += [f"{name} would not hold for OUT, and is left out" for name in listing.left_out]


def apply(
    transport: Transport,
    op: str,
    source: Path,
    target: Path,
    columns: list[str],
    settings: Settings,
    on_progress: Callable[[float], None],
) -> FileRun:
    require_known(source)
    offered = transport.drive(transport.offered())
    names = [each["name"] for each in offered["ops"] + offered["pipelines"]]
    if op not in names:
        raise ArgumentError(f"unknown op {show(op)}; expected one of {', '.join(names)}")
    summaries = Summaries.of(op, settings.arguments, offered)
    in_place = is_same(source, target) and not summaries
    drafts = Drafts(path for path in [source, *settings.files] if not (in_place and is_same(path, source)))
    run = FileRun(transport, op, source, target, columns, settings.arguments, drafts, on_progress, summaries)
    _require_target(run)
    try:
        file = drafts.open(target) if summaries else None
        if source.is_dir():
            _apply_folder(run)
        else:
            _stream(run, _KINDS[source.suffix.lower()], source.suffix)
        if summaries and file:
            run.notes.append(f"{target} holds {', '.join(summaries.write(file))}")
        drafts.publish()
    finally:
        drafts.discard()
    return run
