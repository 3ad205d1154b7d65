"""Builds and loads the stand-in for libcuda.so.1, and does its loading, unloading and launching."""

import atexit
import ctypes
import itertools
import os
import struct
import subprocess
import tempfile
import traceback
from collections import namedtuple
from functools import wraps
from pathlib import Path

from tests.card import streams, tensors
from tests.card.panel import panel
from tests.card.ptx.executor import execute
from tests.card.ptx.parser import parse

SUCCESS, INVALID_VALUE, INVALID_HANDLE, ILLEGAL_ADDRESS = 0, 1, 400, 700
SHARED_BYTES = {75: 65536, 80: 166912, 90: 232448, 100: 232448}
_USUAL_SHARED_BYTES = 101376
_Section = namedtuple("_Section", "name kind flags address offset size")
_SECTION_LAYOUT = struct.Struct("<IIQQQQ")

_kernels = {}
_handles = itertools.count(1)
_alive = []  # What C refers to.


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


def _ptx_in(cubin):
    """ptxas keeps its input in a section of the ELF file, for debuggers."""
    table, entry_bytes, count, names_index = struct.unpack_from("<Q10xHHH", ctypes.string_at(cubin, 64), 40)
    sections = [
        _Section(*_SECTION_LAYOUT.unpack(ctypes.string_at(cubin + table + index * entry_bytes, _SECTION_LAYOUT.size)))
        for index in range(count)
    ]
    names = cubin + sections[names_index].offset
    (section,) = (each for each in sections if ctypes.string_at(names + each.name) == b".nv_debug_ptx_txt")
    return ctypes.string_at(cubin + section.offset, section.size).replace(b"\0", b"\n").decode()


def _hook(*parameters):
    """Makes a function one that C can call. An exception cannot cross, so it becomes a status."""

    def decorate(function):
        @wraps(function)
        def guarded(*arguments):
            try:
                return function(*arguments)
            except Exception:
                traceback.print_exc()
                return INVALID_VALUE

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(guarded)

    return decorate


@_hook(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
def _load(module, cubin):
    module[0] = handle = next(_handles)
    _kernels[handle] = parse(_ptx_in(cubin))
    panel.loads += 1
    return SUCCESS


@_hook(ctypes.c_void_p)
def _unload(handle):
    if _kernels.pop(handle, None) is None:
        panel.double_unloads += 1
        return INVALID_HANDLE
    panel.unloads += 1
    return SUCCESS


@_hook(ctypes.POINTER(_LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def _launch(config, handle, parameters):
    if panel.is_dead:
        return ILLEGAL_ADDRESS
    panel.launches += 1
    if panel.is_free:
        return SUCCESS
    config, kernel = config[0], _kernels[handle]
    blocks, shared_bytes = config.grid[0], config.shared_bytes
    assert list(config.block) == [kernel.threads, 1, 1] and config.grid[1:] == [1, 1] and 0 < blocks < 1 << 31
    arguments = {
        name: int.from_bytes(ctypes.string_at(parameters[index], size), "little")
        for index, (name, size) in enumerate(kernel.parameter_bytes.items())
    }
    memory = tensors.allocations_at(arguments.values())
    streams.by_handle[config.stream or 0].enqueue(lambda: execute(kernel, arguments, blocks, shared_bytes, memory))
    return SUCCESS


def install(capability, driver_version):
    folder = tempfile.TemporaryDirectory(prefix="card-")
    path, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, source], check=True)
    # Once it is loaded, the dynamic linker gives it to whatever asks for that name.
    library = ctypes.CDLL(str(path))
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    _alive.extend((folder, library))
    shared_bytes = SHARED_BYTES.get(capability, _USUAL_SHARED_BYTES)
    for name, value in {
        "capability": capability,
        "shared_bytes": shared_bytes,
        "driver_version": driver_version,
    }.items():
        ctypes.c_int.in_dll(library, f"card_{name}").value = value
    for name, hook in {"load": _load, "unload": _unload, "launch": _launch}.items():
        slot = ctypes.c_void_p.in_dll(library, f"card_{name}")
        slot.value = ctypes.cast(hook, ctypes.c_void_p).value
        atexit.register(setattr, slot, "value", None)
