from functools import cache

import torch

from quantwire_kernels.backends.torch_device import ReferenceBackend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call
from quantwire_kernels.engine.warmup import tuned_backend

BACKENDS = ("reference", "cpu", "triton")
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"


def make_backend(name):
    if name == "triton":
        from quantwire_kernels.backends.gpu.backend import TritonBackend

        return TritonBackend(DEVICE)
    return tuned_backend("cpu") if name == "cpu" else ReferenceBackend(DEVICE)


class Local:
    """`Client.run` without the wire. Fresh memory is poisoned, so that a byte left unwritten shows."""

    def __init__(self, name):
        self.name = name
        self.engine = Engine(make_backend(name))
        self.is_interpreted = name == "triton" and not ON_GPU
        backend = self.engine.backend
        method = "allocate" if name == "cpu" else "_empty"
        allocate = getattr(backend, method)

        def poisoned(size):
            memory = allocate(size)
            memory[:] = 0xFF
            return memory

        setattr(backend, method, poisoned)

    @staticmethod
    @cache
    def named(name):
        return Local(name)

    def run(self, op, x, **arguments):
        return {name: each.to_numpy() for name, each in self.engine.run(make_call(op, x=x, **arguments)).items()}

    def __call__(self, op, x, **arguments):
        return self.run(op, x, **arguments)["y"]
