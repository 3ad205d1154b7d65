"""Compiles the kernel's variants, keeps them, and launches them."""

import ctypes
import hashlib
import secrets
import shutil
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from quantwire_kernels.backends.base import MAY_BLOCK_NANOSECONDS
from quantwire_kernels.backends.gpu.kernel import fused
from quantwire_kernels.backends.gpu.memory import Head
from quantwire_kernels.backends.gpu.variant import Specialisation, Variant, coverage, specialise
from quantwire_kernels.backends.torch_device import DeviceKernel, ReferenceKernel, TorchBackend
from quantwire_kernels.backends.transfers import Region
from quantwire_kernels.binding import Binding
from quantwire_kernels.plan import Grid, Pass

MAX_VARIANTS_ON_DEMAND = 256
_LAUNCH_NANOSECONDS = 15_000
_REMEMBERED_GRIDS = 8
_OVERWRITING = threading.Lock()  # Triton's knobs are the whole process's.


class Constant:
    """A variant as the kernel reads it: Triton takes numbers for compile-time ones only if they are marked so."""

    def __init__(self, value: Any, salt: str = "") -> None:
        self._value, self._salt = value, salt

    def __getattr__(self, name: str) -> Any:
        return _marked(getattr(self._value, name))

    def __getitem__(self, index: int) -> Any:
        return _marked(self._value[index])

    def __repr__(self) -> str:
        # Triton makes function names and cache keys of this.
        return hashlib.sha256(f"{self._value!r}{self._salt}".encode()).hexdigest()[:32]


def _marked(value: Any) -> Any:
    if isinstance(value, int | float | str | tl.dtype):
        return tl.constexpr(value)
    # The compiler looks through a constexpr for attributes; the interpreter does not.
    return Constant(value) if triton.knobs.runtime.interpret else tl.constexpr(Constant(value))


def compile_kernel(specialisation: Specialisation, salt: str = "") -> Any:
    """Needs no GPU. The signature is ours, so Triton specialises on nothing that the variant does not say."""
    variant = specialisation.variant
    signature = {
        "addresses": ("i64",) * len(specialisation.buffers),
        "words": ("i64",) * (len(Head._fields) + len(specialisation.numbers) + len(specialisation.words)),
        "first_program": "i32",
        "V": "constexpr",
    }
    return triton.compile(
        ASTSource(fused, signature, {"V": Constant(variant, salt)}),
        target=GPUTarget("cuda", variant.capability, 32),
        options={"num_warps": variant.warps, "enable_fp_fusion": False, "sanitize_overflow": False},
    )


class TritonKernel(DeviceKernel):
    def __init__(self, specialisation: Specialisation, backend: "TritonBackend") -> None:
        self._specialisation, self._backend = specialisation, backend
        self._variant = Constant(specialisation.variant)
        self._coverage = lru_cache(_REMEMBERED_GRIDS)(partial(coverage, specialisation.variant))
        self._compiled = backend.find(specialisation.variant)
        self.is_ready = self._compiled is not None
        if backend.is_interpreted:
            self.run = np.errstate(all="ignore")(self.run)  # type: ignore[method-assign]

    def compile(self) -> None:
        self._compiled = self._compiled or self._backend.compiled(self._specialisation)

    def working_bytes(self, grid: Grid) -> int:
        return 0

    def nanoseconds(self, grid: Grid) -> int:
        return MAY_BLOCK_NANOSECONDS if self._backend.is_interpreted else _LAUNCH_NANOSECONDS + grid.rows * grid.width

    def grain(self, grid: Grid) -> int | None:
        """Pieces are cut by elements, so the source and the sink must have as many."""
        variant = self._specialisation.variant
        return None if grid.pitch or variant.packs or variant.gathers else self._coverage(grid).stretch.elements

    def overruns(self, grid: Grid) -> set[int]:
        return {buffer.space for buffer in self._specialisation.buffers if self._coverage(grid).overruns}

    def run(self, grid: Grid, binding: Binding, spaces: Sequence[Region], elements: slice | None = None) -> None:
        _, buffers, numbers, words = self._specialisation
        (head, stop, stretch, _), first = self._coverage(grid), 0
        if elements:
            first = elements.start // stretch.elements * stretch.programs
            stop = -(-elements.stop // stretch.elements) * stretch.programs
        addresses = tuple([spaces[buffer.space].address for buffer in buffers])
        words = (*head, *[binding.words[number] for number in numbers], *words)
        self._compiled[stop - first, 1, 1](addresses, words, first, self._variant)


class TritonBackend(TorchBackend):
    """On `cpu`, with TRITON_INTERPRET=1, the same kernels run in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.is_interpreted = device == "cpu"
        major, minor = (0, 0) if self.is_interpreted else torch.cuda.get_device_capability(self._device)
        self.capability = 10 * major + minor
        self._kept_kernels: dict[Variant, Any] = {}
        self._on_demand: OrderedDict[Variant, Any] = OrderedDict()
        self._lock = threading.Lock()

    def kernel(self, pass_: Pass) -> DeviceKernel:
        if pass_.work != "float32":
            return ReferenceKernel(pass_)
        return TritonKernel(specialise(pass_, self.capability), self)

    def find(self, variant: Variant) -> Any:
        with self._lock:
            if variant in self._on_demand:
                self._on_demand.move_to_end(variant)
            return self._kept_kernels.get(variant) or self._on_demand.get(variant)

    def compiled(self, specialisation: Specialisation) -> Any:
        if (kernel := self.find(specialisation.variant)) is not None:
            return kernel
        is_kept = self.keeps_every_kernel
        if self.is_interpreted:
            kernel = fused
        else:
            kernel = self._from_cache(specialisation) if is_kept else self._uncached(specialisation)
        with self._lock:
            self.compiles += 1
            (self._kept_kernels if is_kept else self._on_demand)[specialisation.variant] = kernel
            if len(self._on_demand) > MAX_VARIANTS_ON_DEMAND:
                self._on_demand.popitem(last=False)
        return kernel

    def _load(self, specialisation: Specialisation, salt: str = "") -> Any:
        with torch.cuda.device(self._device):
            kernel = compile_kernel(specialisation, salt)
            kernel[1, 1, 1]  # Choosing a grid loads it, here, where the current device is ours.
        return kernel

    def _from_cache(self, specialisation: Specialisation) -> Any:
        try:
            return self._load(specialisation)
        except Exception:  # The cache's entry may be damaged, so write it anew.
            with _OVERWRITING, triton.knobs.compilation.scope():
                triton.knobs.compilation.always_compile = True
                return self._load(specialisation)

    def _uncached(self, specialisation: Specialisation) -> Any:
        """Callers must not fill the disk or the device. The salt makes this cache entry ours alone to remove."""
        kernel = self._load(specialisation, secrets.token_hex(8))
        shutil.rmtree(Path(next(iter(kernel.metadata_group.values()))).parent, ignore_errors=True)
        if not hasattr(kernel, "__del__"):  # Before 3.8, Triton never unloads a kernel.
            unload = ctypes.CDLL("libcuda.so.1").cuModuleUnload
            weakref.finalize(kernel, unload, ctypes.c_void_p(kernel.module)).atexit = False
        return kernel
