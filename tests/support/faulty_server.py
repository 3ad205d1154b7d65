"""The real server on the reference or the interpreter, with faults that a call brings on by the length of its x."""

import os
import time
from pathlib import Path

import torch

from quantwire_kernels.backends import choose
from quantwire_kernels.backends.torch_device import ReferenceBackend
from quantwire_kernels.engine import warmup
from quantwire_service.commands.main import main

OUT_OF_MEMORY, LEAVES_A_TRACE, SLOW, BUG, SLOW_COMPILE = range(101, 106)


def wait_for_the_gate():
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.01)


class FaultyBackend(ReferenceBackend):
    name = "faulty"

    def load(self, plan):
        program = super().load(plan)
        if plan.outputs[0].spec.shape == (1, SLOW_COMPILE):
            program.is_ready, program.kernels[0].compile = False, wait_for_the_gate
        return program

    def execute(self, tasks):
        shape = next(iter(tasks[0].binding.outputs.values())).shape
        if shape == (OUT_OF_MEMORY,):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 PiB")
        if shape == (BUG,):
            raise KeyError("a secret")
        if shape == (LEAVES_A_TRACE,):
            Path(os.environ["GATE"]).with_name("trace").touch()
        if shape == (SLOW,):
            wait_for_the_gate()
        yield from super().execute(tasks)
        if os.getenv("WRONG"):
            tasks[0].main += 1


def tuned_backend(device):
    if os.getenv("CANNOT_COMPILE"):
        raise RuntimeError("Failed to find C compiler")
    if os.getenv("TRITON_INTERPRET"):
        from quantwire_kernels.backends.gpu.backend import TritonBackend

        return TritonBackend(device)
    return FaultyBackend(device)


if __name__ == "__main__":
    choose.tuned_backend = warmup.tuned_backend = tuned_backend
    if os.getenv("TRITON_INTERPRET"):
        warmup.COMMON_DTYPES = ("float32",)
    main()
