"""Compiles the kernel's variants, keeps them, and launches them."""

import ctypes
import hashlib
import secrets
import shutil
import threading
import weakref
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from quantwire_kernels.backends.gpu.kernel import fused
from quantwire_kernels.backends.gpu.variant import Launch, Variant, describe
from quantwire_kernels.backends.reference import Spaces
from quantwire_kernels.backends.torch_device import Launcher, ReferenceBackend
from quantwire_kernels.plan import Pass, Plan

MAX_VARIANTS_ON_DEMAND = 256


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


def compile_launch(launch: Launch, salt: str = "") -> Any:
    """Needs no GPU. The signature is ours, so Triton specialises on nothing that the variant does not say."""
    signature = {"addresses": ("i64",) * len(launch.buffers), "words": ("i64",) * len(launch.words), "V": "constexpr"}
    return triton.compile(
        ASTSource(fused, signature, {"V": Constant(launch.variant, salt)}),
        target=GPUTarget("cuda", launch.variant.capability, 32),
        options={"num_warps": launch.variant.warps, "enable_fp_fusion": False, "sanitize_overflow": False},
    )


class TritonBackend(ReferenceBackend):
    """On `cpu`, with TRITON_INTERPRET=1, the same kernels run in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        major, minor = torch.cuda.get_device_capability(self._device) if self._is_cuda else (0, 0)
        self.capability = 10 * major + minor
        self._warm: dict[Variant, Any] = {}
        self._on_demand: OrderedDict[Variant, Any] = OrderedDict()
        self._lock = threading.Lock()

    def working_bytes(self, step: Pass) -> int:
        return 0 if step.work == "float32" else super().working_bytes(step)

    def must_compile(self, plan: Plan) -> bool:
        return any(
            self._find(describe(step, self.capability).variant) is None
            for step in plan.passes
            if step.work == "float32"
        )

    def launcher(self, step: Pass) -> Launcher:
        if step.work != "float32":
            return super().launcher(step)
        return self.starter(describe(step, self.capability))

    def starter(self, launch: Launch) -> Launcher:
        run = self._kernel(launch)[launch.programs, 1, 1]
        variant, words = Constant(launch.variant), launch.words
        places = [buffer[:2] for buffer in launch.buffers]

        def start(spaces: Spaces) -> None:
            run(tuple([spaces[space].data_ptr() + offset for space, offset in places]), words, variant)

        return start if self._is_cuda else np.errstate(all="ignore")(start)

    def _find(self, variant: Variant) -> Any:
        with self._lock:
            if variant in self._on_demand:
                self._on_demand.move_to_end(variant)
            return self._warm.get(variant) or self._on_demand.get(variant)

    def _kernel(self, launch: Launch) -> Any:
        if (kernel := self._find(launch.variant)) is not None:
            return kernel
        kernel = self._compile(launch) if self._is_cuda else fused
        with self._lock:
            self.compiles += 1
            (self._warm if self.warming else self._on_demand)[launch.variant] = kernel
            if len(self._on_demand) > MAX_VARIANTS_ON_DEMAND:
                self._on_demand.popitem(last=False)
        return kernel

    def _compile(self, launch: Launch) -> Any:
        self.adopt_thread()
        kernel = compile_launch(launch, salt="" if self.warming else secrets.token_hex(8))
        kernel._init_handles()  # Loads it here, where the current device is ours.
        if not self.warming:
            # Callers must not fill the disk or the device. The salt made this cache entry ours alone to remove,
            # and Triton never unloads a kernel, so that is done once no cache or plan holds it.
            shutil.rmtree(Path(next(iter(kernel.metadata_group.values()))).parent, ignore_errors=True)
            unload = ctypes.CDLL("libcuda.so.1").cuModuleUnload
            weakref.finalize(kernel, unload, ctypes.c_void_p(kernel.module)).atexit = False
        return kernel
