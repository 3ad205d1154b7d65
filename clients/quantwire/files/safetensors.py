"""safetensors files: every tensor that matches a glob is replaced, and the rest are copied."""

import fnmatch
import re
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, Any

from quantwire.files.chunks import lengthened, results
from quantwire.files.run import FileRun
from quantwire.files.tensor_file import TensorFile, in_safetensors
from quantwire_protocol import safetensors
from quantwire_protocol.dtypes import FLOATS
from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.ops import OPS, output_name
from quantwire_protocol.tensor import Tensor, Tensors

_COPY_BYTES = 8 << 20


class _NoSuchSiblingError(ArgumentError):
    pass


def _matches(patterns: list[str], names: list[str]) -> dict[str, str]:
    """Each chosen tensor, with the first pattern that it matches."""
    chosen: dict[str, str] = {}
    for pattern in patterns or (names if len(names) == 1 else ["x"]):
        matched = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        if not matched:
            raise ArgumentError(f"no tensor matches {show(pattern)}; give --column a name or glob among {show(names)}")
        chosen = dict.fromkeys(matched, pattern) | chosen
    return chosen


def _sibling(run: FileRun, header: safetensors.Header, name: str, pattern: str, template: str) -> TensorFile:
    """In the template, `{name}` is the matched name, and each `*` is what the glob's own `*` matched."""
    wildcards = re.fullmatch(re.escape(pattern).replace(r"\*", "(.*)").replace(r"\?", "."), name)
    for text in wildcards.groups() if wildcards else ():
        template = template.replace("*", text, 1)
    if (wanted := template.replace("{name}", name)) not in header.entries:
        raise _NoSuchSiblingError(f"there is no tensor {show(wanted)} to go with {show(name)}")
    return in_safetensors(run.source, wanted, header.entries[wanted])


class _Spool:
    """Results wait here, since the header that goes first needs all their shapes."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.entries: dict[str, safetensors.Entry] = {}
        self.places: dict[str, list[range]] = {}

    def append(self, name: str, output: str, result: Tensor) -> None:
        stored, tag = result.as_storage(output), result.spec.tag(output)  # This refuses rows that end mid-byte.
        if result.dtype in safetensors.CODES:
            stored, tag = result, None
        before, start = self.entries.get(name), self.file.tell()
        size = (before.stop if before else 0) + len(stored.data)
        shape = lengthened(before and before.shape, stored)
        self.entries[name] = safetensors.Entry(safetensors.CODES[stored.dtype], shape, 0, size, tag)
        self.places.setdefault(name, []).append(range(start, start + len(stored.data)))
        self.file.write(stored.data.data)


def _compute(run: FileRun, header: safetensors.Header, keep: Callable[[str, Tensors], None]) -> None:
    chosen = _matches(run.columns, list(header.entries))
    tensors = {name: in_safetensors(run.source, name, header.entries[name]) for name in chosen}
    total = sum(x.spec.nbytes for x in tensors.values()) or 1
    skipped: list[ArgumentError] = []
    for name, x in tensors.items():
        try:
            for outputs in results(run, x, partial(_sibling, run, header, name, chosen[name]), x.spec.nbytes / total):
                keep(name, outputs)
        except _NoSuchSiblingError as error:
            # A glob such as *.weight also matches the layers that a checkpoint leaves unquantized.
            if x.dtype not in FLOATS or not (run.op in OPS and OPS[run.op].decodes):
                raise
            skipped.append(error)
        except ArgumentError as error:
            raise error.within(f"tensor {show(name)}") from None
    if len(skipped) == len(chosen):
        raise skipped[0]
    if skipped:
        run.notes.append(f"{len(skipped)} matching tensors are floats without a scale, and are copied unchanged")


def apply_safetensors(run: FileRun) -> None:
    if summaries := run.summaries:
        with run.source.open("rb") as source:
            _compute(run, safetensors.read_header(source), lambda name, outputs: summaries.add(name, [(1, outputs)]))
        return
    target = run.drafts.open(run.target)
    with run.source.open("rb") as source, tempfile.TemporaryFile(dir=run.target.parent) as spool_file:
        header, spool = safetensors.read_header(source), _Spool(spool_file)
        if extra := run.source.stat().st_size - header.end:
            raise MalformedError(f"{run.source} has {extra} bytes after its last tensor, which OUT would lose")

        def keep(name: str, outputs: Tensors) -> None:
            for output, result in outputs.items():
                spool.append(output_name(name, output, header.entries), output, result)

        _compute(run, header, keep)
        ordered = safetensors.aligned(header.entries | spool.entries)
        target.write(safetensors.write_header(ordered, header.metadata))
        for name, entry in ordered.items():
            if name in spool.places:
                _copy(spool.file, spool.places[name], target)
            else:
                _copy(source, [range(entry.start, entry.stop)], target)


def _copy(source: IO[bytes], places: Iterable[range], target: Any) -> None:
    for place in places:
        source.seek(place.start)
        for done in range(0, len(place), _COPY_BYTES):
            target.write(source.read(min(_COPY_BYTES, len(place) - done)))
