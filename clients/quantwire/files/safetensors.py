"""safetensors files: every tensor that matches a glob is replaced, and the rest are copied."""

import fnmatch
import re
import tempfile
from typing import Any, BinaryIO

from quantwire.files.chunks import joined, results
from quantwire.files.run import Job
from quantwire.files.tensor_file import Stored, in_safetensors
from quantwire_protocol import safetensors
from quantwire_protocol.codecs.arrow.columns import added_name
from quantwire_protocol.dtypes import FLOATS
from quantwire_protocol.errors import ArgumentError, show

_COPY_BYTES = 8 << 20


class _NoSuchSiblingError(ArgumentError):
    pass


def _matches(pattern: str | None, names: list[str]) -> list[str]:
    if pattern is None and len(names) == 1:
        return names
    matched = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern or "x")]
    if not matched:
        raise ArgumentError(
            f"no tensor matches {show(pattern or 'x')}; give --column a name or glob among {show(names)}"
        )
    return matched


def _sibling_name(template: str, name: str, pattern: str | None) -> str:
    """`{name}` is the matched name, and each `*` is what the glob's own `*` matched."""
    wildcards = re.fullmatch(re.escape(pattern or "").replace(r"\*", "(.*)").replace(r"\?", "."), name)
    for text in wildcards.groups() if wildcards else ():
        template = template.replace("*", text, 1)
    return template.replace("{name}", name)


def apply_safetensors(job: Job) -> None:
    """Results wait in a temporary file, since the header that goes first needs all their shapes."""
    with job.source.open("rb") as source, tempfile.TemporaryFile(dir=(draft := job.draft(job.target)).parent) as spool:
        entries, metadata = safetensors.read_header(source)
        names = _matches(job.column, list(entries))
        total = sum(entries[name].stop - entries[name].start for name in names) or 1
        written: dict[str, safetensors.Entry] = {}
        extents: dict[str, list[tuple[int, int]]] = {}
        skipped: list[ArgumentError] = []
        for name in names:

            def sibling(template: str, name: str = name) -> Stored:
                if (wanted := _sibling_name(template, name, job.column)) not in entries:
                    raise _NoSuchSiblingError(f"there is no tensor {show(wanted)} to go with {show(name)}")
                return in_safetensors(job.source, wanted, entries[wanted])

            x = in_safetensors(job.source, name, entries[name])
            try:
                for outputs in results(job, x, sibling, x.spec.nbytes / total):
                    for output, result in outputs.items():
                        key = name if output == "y" else added_name(name, output, list(entries))
                        tensor = result if result.dtype in safetensors.CODES else result.as_storage(output)
                        before = written.get(key)
                        size = (before.stop if before else 0) + len(tensor.data)
                        shape = joined(before and before.shape, tensor)
                        written[key] = safetensors.Entry(safetensors.CODES[tensor.dtype], shape, 0, size)
                        extents.setdefault(key, []).append((spool.tell(), len(tensor.data)))
                        spool.write(tensor.data.data)
            except _NoSuchSiblingError as error:
                # A glob such as *.weight also matches the layers that a checkpoint leaves unquantized.
                if x.dtype not in FLOATS or job.op != "dequantize_linear":
                    raise
                skipped.append(error)
            except ArgumentError as error:
                raise error.within(f"tensor {show(name)}") from None
        if len(skipped) == len(names):
            raise skipped[0]
        if skipped:
            job.notes.append(f"{len(skipped)} matching tensors are floats without a scale, and are copied unchanged")
        # Widest elements first, so that every tensor is aligned.
        ordered = dict(sorted((entries | written).items(), key=lambda item: -_element_bits(item[1].code)))
        with draft.open("wb") as target:
            target.write(safetensors.write_header(ordered, metadata))
            for key, entry in ordered.items():
                for start, size in extents.get(key, [(entry.start, entry.stop - entry.start)]):
                    _copy(spool if key in extents else source, start, size, target)


def _element_bits(code: str) -> int:
    return int(found[0]) if (found := re.search(r"\d+", code)) else 8


def _copy(source: Any, start: int, size: int, target: BinaryIO) -> None:
    source.seek(start)
    for done in range(0, size, _COPY_BYTES):
        target.write(source.read(min(_COPY_BYTES, size - done)))
