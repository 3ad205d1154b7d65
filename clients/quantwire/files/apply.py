"""Chooses how to read a file, and publishes the outputs if all goes well."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from quantwire.files.arrow import apply_arrow
from quantwire.files.drafts import Drafts, is_same
from quantwire.files.npy import apply_npy
from quantwire.files.parquet import apply_parquet
from quantwire.files.run import FileRun
from quantwire.files.safetensors import apply_safetensors
from quantwire.files.settings import Settings
from quantwire.transports.base import Transport
from quantwire_protocol.errors import ArgumentError, show

_KINDS = {
    **dict.fromkeys((".parquet", ".pq"), apply_parquet),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), apply_arrow),
    ".npy": apply_npy,
    ".safetensors": apply_safetensors,
}


def stream_for(source: Path, target: Path) -> Callable[[FileRun], None]:
    stream = _KINDS.get(source.suffix.lower())
    if stream is None:
        raise ArgumentError(f"cannot tell what {source} holds; expected a name that ends in {', '.join(_KINDS)}")
    if target.is_dir() or _KINDS.get(target.suffix.lower(), stream) is not stream:
        raise ArgumentError(f"OUT is {target}; expected a file of IN's kind, {source.suffix}")
    return stream


def apply(
    transport: Transport,
    op: str,
    source: Path,
    target: Path,
    columns: list[str],
    settings: Settings,
    on_progress: Callable[[float], None],
) -> FileRun:
    stream = stream_for(source, target)
    offered = transport.drive(transport.offered())
    names = [each["name"] for each in offered["ops"] + offered["pipelines"]]
    if op not in names:
        raise ArgumentError(f"unknown op {show(op)}; expected one of {', '.join(names)}")
    in_place = is_same(source, target)
    drafts = Drafts(path for path in [source, *settings.files] if not (in_place and is_same(path, source)))
    run = FileRun(transport, op, source, target, columns, settings.arguments, drafts, on_progress)
    try:
        stream(run)
        drafts.publish()
    except pa.ArrowException as error:
        raise ArgumentError(
            f"cannot convert {source}; check that it is a whole {source.suffix} file of known types: {error}"
        ) from None
    finally:
        drafts.discard()
    return run
