""".npy files. Further outputs go to companions: files of their own, beside OUT."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from quantwire.files import npy_header
from quantwire.files.chunks import lengthened, results
from quantwire.files.drafts import is_same, were_published_together
from quantwire.files.run import FileRun
from quantwire.files.tensor_file import TensorFile
from quantwire_protocol.dtypes import FLOATS, QUANTIZED
from quantwire_protocol.errors import ArgumentError, QuantwireError, show
from quantwire_protocol.merging import summing
from quantwire_protocol.ops import OPS
from quantwire_protocol.tensor import MAIN_OUTPUT, Shape, Spec


def _companion(run: FileRun, output: str) -> Path:
    return run.target.with_stem(f"{run.target.stem}_{output}")


def _goes_with_old_target(run: FileRun, path: Path) -> bool:
    """Whether an earlier run wrote this beside an OUT that is now being replaced, and nothing here needs it."""
    is_needed = is_same(run.target, run.source) or run.drafts.is_protected(path)
    with suppress(QuantwireError, OSError):
        return not is_needed and were_published_together(run.target, path) and npy_header.read(path).is_companion
    return False


def _clear_the_way(run: FileRun, companions: list[str], *, makes_codes: bool) -> None:
    """No file may be lost, and none may stay that would be taken for part of these outputs."""
    by_rows = [op for op in OPS.values() if not summing(op.outputs)]
    related = {name for op in by_rows if op.outputs.keys() & companions for name in op.outputs}
    related |= {name for op in OPS.values() if makes_codes and op.decodes for name in op.tensor_arguments}
    for name in sorted({name for op in by_rows for name in op.outputs} - {MAIN_OUTPUT}):
        path = _companion(run, name)
        if _goes_with_old_target(run, path):
            if name not in companions:
                run.drafts.remove_on_success(path)
                run.notes.append(f"{path} went with the old {run.target}, and is removed")
        elif name in related and os.path.lexists(path) and not run.drafts.is_protected(path):
            harm = "overwrite" if name in companions else "seem to go with"
            raise ArgumentError(f"an output would {harm} {path}; remove that, or choose another OUT")


def _no_sibling(name: str) -> TensorFile:
    raise ArgumentError(f"a .npy file has no tensor {show(name)}; give it as @FILE.npy")


def apply_npy(run: FileRun) -> None:
    """The op's first output goes to OUT."""
    if run.columns:
        raise ArgumentError("a .npy file holds one tensor; leave --column out")
    x, end = npy_header.read(run.source, run.arguments.get("x_dtype"))
    if run.summaries:
        run.summaries.add("x", [(1, outputs) for outputs in results(run, x, _no_sibling, 1)])
        return
    target = run.drafts.open(run.target)
    files: dict[str, BinaryIO] = {}
    shapes: dict[str, Shape] = {}
    for outputs in results(run, x, _no_sibling, 1):
        if new := [name for name in outputs if name not in files]:
            if not files:
                files[new.pop(0)] = target
            makes_codes = x.dtype in FLOATS and any(each.dtype in QUANTIZED for each in outputs.values())
            _clear_the_way(run, [*list(files)[1:], *new], makes_codes=makes_codes)
            files |= {name: run.drafts.open(_companion(run, name)) for name in new}
            run.notes += [f"{name} is in {_companion(run, name)}" for name in new]
        for name, result in outputs.items():
            file, stored, tag = files[name], result.as_storage(name), result.spec.tag(name)
            if name not in shapes and stored.dtype != result.dtype:
                run.notes.append(f".npy has no {result.dtype}, so {name} is stored as {stored.dtype}")
            shapes[name] = lengthened(shapes.get(name), stored)
            file.seek(0)
            file.write(npy_header.write(Spec(stored.dtype, shapes[name]), tag, is_companion=file is not target))
            file.seek(0, 2)
            file.write(stored.data.data)
    if run.source.stat().st_size > end:
        run.notes.append("what follows the first array is copied unchanged")
        with run.source.open("rb") as source:
            source.seek(end)
            shutil.copyfileobj(source, target)
