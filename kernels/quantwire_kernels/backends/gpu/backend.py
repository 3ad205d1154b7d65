"""Compiles the kernel's variants, keeps them, and launches them."""

import ctypes
import hashlib
import secrets
import shutil
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from quantwire_kernels.backends.base import MAY_BLOCK_NANOSECONDS, reference_bytes
from quantwire_kernels.backends.gpu.kernel import fused
from quantwire_kernels.backends.gpu.variant import Specialisation, Variant, specialise
from quantwire_kernels.backends.torch_device import Launcher, TorchBackend, reference_launcher
from quantwire_kernels.backends.transfers import Region
from quantwire_kernels.plan import Pass, Plan

MAX_VARIANTS_ON_DEMAND = 256
_LAUNCH_NANOSECONDS = 15_000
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
        "words": ("i64",) * len(specialisation.words),
        "first_program": "i32",
        "V": "constexpr",
    }
    return triton.compile(
        ASTSource(fused, signature, {"V": Constant(variant, salt)}),
        target=GPUTarget("cuda", variant.capability, 32),
        options={"num_warps": variant.warps, "enable_fp_fusion": False, "sanitize_overflow": False},
    )


class TritonBackend(TorchBackend):
    """On `cpu`, with TRITON_INTERPRET=1, the same kernels run in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._is_interpreted = device == "cpu"
        major, minor = (0, 0) if self._is_interpreted else torch.cuda.get_device_capability(self._device)
        self.capability = 10 * major + minor
        self._kept_kernels: dict[Variant, Any] = {}
        self._on_demand: OrderedDict[Variant, Any] = OrderedDict()
        self._lock = threading.Lock()

    def working_bytes(self, pass_: Pass) -> int:
        return 0 if pass_.work == "float32" else reference_bytes(pass_)

    def nanoseconds(self, pass_: Pass) -> int:
        if pass_.work != "float32" or self._is_interpreted:
            return MAY_BLOCK_NANOSECONDS
        return _LAUNCH_NANOSECONDS + pass_.rows * pass_.width

    def must_compile(self, plan: Plan) -> bool:
        return any(
            self._find(specialise(pass_, self.capability).variant) is None
            for pass_ in plan.passes
            if pass_.work == "float32"
        )

    def launcher(self, pass_: Pass) -> Launcher:
        if pass_.work != "float32":
            return reference_launcher(pass_)
        return self.launcher_of(specialise(pass_, self.capability))

    def launcher_of(self, specialisation: Specialisation) -> Launcher:
        kernel, variant = self._kernel(specialisation), Constant(specialisation.variant)
        _, programs, buffers, words, stretch, overrun = specialisation

        def run(spaces: Sequence[Region], elements: slice | None = None) -> None:
            first, stop = 0, programs
            if elements:
                first = elements.start // stretch.elements * stretch.programs
                stop = -(-elements.stop // stretch.elements) * stretch.programs
            addresses = tuple([spaces[buffer.space].address + buffer.offset for buffer in buffers])
            kernel[stop - first, 1, 1](addresses, words, first, variant)

        quiet_run = np.errstate(all="ignore")(run) if self._is_interpreted else run
        return Launcher(quiet_run, stretch.elements, frozenset(buffer.space for buffer in overrun))

    def _find(self, variant: Variant) -> Any:
        with self._lock:
            if variant in self._on_demand:
                self._on_demand.move_to_end(variant)
            return self._kept_kernels.get(variant) or self._on_demand.get(variant)

    def _kernel(self, specialisation: Specialisation) -> Any:
        if (kernel := self._find(specialisation.variant)) is not None:
            return kernel
        is_kept = self.keeps_every_kernel
        if self._is_interpreted:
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
