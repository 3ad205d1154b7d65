"""The comparison at start must not pass a broken kernel."""

import numpy as np
import pytest

from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import sample_calls
from quantwire_kernels.engine.warmup import MismatchError, compare
from quantwire_protocol.tensor import Tensor
from tests.support.backends import make_backend

CALLS = sample_calls(3, 4096, "float32")


def compare_spoiled(label, spoil):
    class Spoiled(Engine):
        def run(self, call):
            outputs = super().run(call)
            y = outputs["y"].to_numpy().copy()
            spoil(y)
            return outputs | {"y": Tensor.from_numpy(y)}

    compare(Spoiled(make_backend("cpu")), Engine(make_backend("reference")), label, CALLS[label])


def one_last_bit(y):
    y.view(np.uint32)[1, 7] ^= 1


def test_an_op_without_a_sum_must_match_in_every_bit():
    compare_spoiled("layer_norm", one_last_bit)
    with pytest.raises(MismatchError, match="y of scale"):
        compare_spoiled("scale", one_last_bit)
