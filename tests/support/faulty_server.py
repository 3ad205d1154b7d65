"""The real server on the device path, with faults that a call brings on by the length of its x.

On a machine without a GPU the device is the CPU, and the kernels are the reference's or the interpreter's.
"""

import os
import time

import torch

from quantwire_kernels.backends.torch_device import ReferenceBackend
from quantwire_kernels.engine import warmup
from quantwire_service.commands import main
from quantwire_service.runtime import worker

OUT_OF_MEMORY, FATAL, SLOW, BUG, SLOW_COMPILE, DIES_LATER, HANGS = range(101, 108)


class FaultyBackend(ReferenceBackend):
    name = "faulty"
    broken_from = float("inf")

    def must_compile(self, plan):
        return plan.outputs[0][1].shape == (SLOW_COMPILE,)

    def load(self, plan):
        program, shape = super().load(plan), plan.outputs[0][1].shape
        while self.must_compile(plan) and not os.path.exists(os.environ["GATE"]):
            time.sleep(0.01)

        def faulty(inputs):
            if shape == (OUT_OF_MEMORY,):
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 PiB")
            if shape == (BUG,):
                raise KeyError("a secret")
            if shape in ((FATAL,), (DIES_LATER,)):
                self.broken_from = time.monotonic() + 0.2 * (shape == (DIES_LATER,))
            while shape == (HANGS,) or (shape == (SLOW,) and not os.path.exists(os.environ["GATE"])):
                time.sleep(0.01)
            block = program(inputs)
            return block + 1 if os.getenv("WRONG") else block

        return faulty

    def synchronize(self):
        super().synchronize()
        if time.monotonic() >= self.broken_from:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


def tuned_backend(device):
    if os.getenv("CANNOT_COMPILE"):
        raise RuntimeError("Failed to find C compiler")
    if os.getenv("TRITON_INTERPRET"):
        from quantwire_kernels.backends.gpu.backend import TritonBackend

        return TritonBackend(device)
    return FaultyBackend(device)


if __name__ == "__main__":
    warmup.tuned_backend = tuned_backend
    if os.getenv("TRITON_INTERPRET"):
        warmup.COMMON_DTYPES = ("float32",)
    worker.PROBE_SECONDS, worker.HUNG_SECONDS = 0.5, float(os.getenv("HUNG_SECONDS", "120"))
    main.main()
