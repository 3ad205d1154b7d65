""".npy files. Further outputs go to files of their own, beside OUT."""

from contextlib import ExitStack
from typing import BinaryIO

import numpy as np

from quantwire.files.chunks import joined, results
from quantwire.files.run import Job
from quantwire.files.tensor_file import Stored, open_npy
from quantwire_protocol.dtypes import NUMPY, PLAIN
from quantwire_protocol.errors import ArgumentError, show


def _npy_header(file: BinaryIO, dtype: str, shape: tuple[int, ...]) -> None:
    # NumPy pads its header so that the leading size can grow in place.
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": NUMPY[dtype].str, "fortran_order": False, "shape": shape})
    file.seek(0, 2)


def apply_npy(job: Job) -> None:
    def no_sibling(name: str) -> Stored:
        raise ArgumentError(f"a .npy file has no tensor {show(name)}; give it as @FILE.npy")

    if job.column:
        raise ArgumentError("a .npy file holds one tensor; leave --column out")
    shapes: dict[str, tuple[int, ...]] = {}
    with ExitStack() as stack:
        files = {"y": stack.enter_context(job.draft(job.target).open("wb"))}
        for outputs in results(job, open_npy(job.source, job.arguments.get("x_dtype")), no_sibling, 1):
            for name, result in outputs.items():
                tensor = result if result.dtype in PLAIN else result.as_storage(name)
                if name not in files:
                    path = job.target.with_stem(f"{job.target.stem}_{name}")
                    files[name] = stack.enter_context(job.draft(path).open("wb"))
                    job.notes.append(f"{name} is in {path}")
                if name not in shapes and tensor.dtype != result.dtype:
                    job.notes.append(f".npy has no {result.dtype}, so {name} is stored as {tensor.dtype}")
                shapes[name] = joined(shapes.get(name), tensor)
                _npy_header(files[name], tensor.dtype, shapes[name])
                files[name].write(tensor.data.data)
