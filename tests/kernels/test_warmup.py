"""The comparison at start must not pass a broken kernel."""

import numpy as np
import pytest

from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call, sample_calls
from quantwire_kernels.engine.warmup import MismatchError, compare
from quantwire_protocol.tensor import Tensor
from tests.support.backends import make_backend

CALLS = sample_calls(3, 4096, "float32")


def compare_spoiled(label, spoil, call=None):
    class Spoiled(Engine):
        def run(self, call):
            (outputs,) = super().run(call)
            y = outputs["y"].to_numpy().copy()
            spoil(y)
            return [outputs | {"y": Tensor.from_numpy(y)}]

    compare(Spoiled(make_backend("cpu")), Engine(make_backend("reference")), label, call or CALLS[label])


def one_last_bit(y):
    y.view(np.uint32)[1, 7] ^= 1


def test_an_op_without_a_sum_must_match_in_every_bit():
    compare_spoiled("layer_norm", one_last_bit)
    with pytest.raises(MismatchError, match="y of scale"):
        compare_spoiled("scale", one_last_bit)


@pytest.mark.parametrize(("label", "wrong"), [("layer_norm", np.nan), ("rms_norm", 1.5), ("fused chain", 100)])
def test_one_wrong_value_of_a_norm_is_a_mismatch(label, wrong):
    with pytest.raises(MismatchError):
        compare_spoiled(label, lambda y: y.put(4100, wrong))


def test_a_chain_that_rounds_after_a_norm_may_flip_a_code_but_not_give_nan():
    steps = [{"op": "layer_norm"}, {"op": "quantize_linear", "scale": 0.1}, {"op": "dequantize_linear", "scale": 0.1}]
    call = make_call("chain", x=CALLS["scale"].tensors["x"].to_numpy(), steps=steps)
    compare_spoiled("rounded", lambda y: y.put(9, y.flat[9] + 0.1), call)
    with pytest.raises(MismatchError):
        compare_spoiled("rounded", lambda y: y.put(9, np.nan), call)
