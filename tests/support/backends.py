from functools import cache

import torch

from quantwire_kernels.backends.base import Task, finish
from quantwire_kernels.backends.choose import reference_backend, tuned_backend
from quantwire_kernels.binding import Binding
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call
from quantwire_protocol.tensor import Tensor
from tests import card

BACKENDS = ("reference", "cpu", "triton")
ON_GPU = torch.cuda.is_available()
"""A real one, or the simulated card."""
ON_REAL_GPU = ON_GPU and not card.CAPABILITY
DEVICE = "cuda:0" if ON_GPU else "cpu"


def make_backend(name):
    if name == "triton":
        from quantwire_kernels.backends.gpu.backend import TritonBackend

        return TritonBackend(DEVICE)
    return tuned_backend("cpu") if name == "cpu" else reference_backend(DEVICE)


class Local:
    """`Client.run` on a chosen back end. Fresh memory is poisoned, so that a byte left unwritten shows."""

    def __init__(self, name):
        self.name = name
        self.engine = Engine(make_backend(name))
        self.is_slow = name == "triton" and not ON_REAL_GPU
        backend = self.engine.backend
        method = "allocate" if name == "cpu" else "allocate_on_device"
        allocate = getattr(backend, method)

        def poisoned(size):
            memory = allocate(size)
            memory[:] = 0xFF
            return memory

        if name == "cpu" or not card.CAPABILITY:  # The simulated card poisons its own.
            setattr(backend, method, poisoned)

    @staticmethod
    @cache
    def named(name):
        return Local(name)

    def run(self, op, x, **arguments):
        (outputs,) = self.engine.run(make_call(op, x=x, **arguments))
        return {name: each.to_numpy() for name, each in outputs.items()}

    def run_plan(self, plan, *inputs):
        """For what no op lowers to."""
        backend = self.engine.backend
        program = backend.load(plan)
        program.compile()
        task = Task(program, Binding(plan), [Tensor.from_numpy(each).data for each in inputs])
        finish(backend.execute([task]))
        return {name: each.to_numpy() for name, each in task.results().items()}

    def __call__(self, op, x, **arguments):
        return self.run(op, x, **arguments)["y"]
