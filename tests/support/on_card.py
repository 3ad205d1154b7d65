"""Checks that need a process of their own: `python -m tests.card -m tests.support.on_card NAME ...`."""

import gc
import sys

import numpy as np

from quantwire_kernels.backends.gpu import backend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call
from quantwire_kernels.engine.warmup import prove
from tests.card.panel import panel


def compare():
    prove(Engine(backend.TritonBackend("cuda:0")), widths=(1024,))
    assert panel.launches > 60


def evict():
    backend.MAX_VARIANTS_ON_DEMAND = 1
    card = backend.TritonBackend("cuda:0")
    card.keeps_every_kernel = False
    for steps in (1, 2, 3):
        Engine(card).run(make_call("chain", x=np.ones(4, np.float32), steps=[{"op": "scale"}] * steps))
    gc.collect()
    assert (panel.loads, panel.unloads, panel.double_unloads) == (3, 2, 0)


if __name__ == "__main__":
    for job in sys.argv[1:]:
        globals()[job]()
