"""`Client.local` with tensors that are on the card already."""

import asyncio
import os

import numpy as np
import pytest
import torch

from quantwire import ArgumentError, AsyncClient, Client, StartError
from tests.card.panel import panel
from tests.support import oracle
from tests.support.strategies import values

X, WEIGHT = values("float32", (5, 384)), values("float32", 384)


@pytest.fixture(scope="module")
def qw():
    client = Client.local("cuda")
    assert client.transport.start().backend.name == "triton"
    return client


def on_card(array):
    return torch.from_numpy(array).cuda()


def test_a_tensor_on_the_card_stays_there(qw):
    x, weight = on_card(X), on_card(WEIGHT)
    with panel.counting() as counted:
        y = qw.rms_norm(x, weight)
        codes, scale = qw.dynamic_quantize(y)
    assert y.is_cuda and codes.is_cuda and scale.is_cuda
    assert [counted[name] for name in ("uploads", "launches", "downloads", "synchronisations")] == [0, 2, 0, 0]
    oracle.assert_same_bits(codes.cpu().numpy(), qw.dynamic_quantize(qw.rms_norm(X, WEIGHT))[0])


def test_host_and_card_tensors_mix(qw):
    expected = qw.rms_norm(X, WEIGHT)
    oracle.assert_same_bits(qw.rms_norm(on_card(X), WEIGHT).cpu().numpy(), expected)
    oracle.assert_same_bits(qw.rms_norm(X, on_card(WEIGHT)), expected)
    results = qw.batch("rms_norm", [{"x": on_card(X)}, {"x": X}, {"x": on_card(X[:0])}], weight=WEIGHT)
    assert [type(each["y"]) is np.ndarray for each in results] == [False, True, False]
    assert qw.scale(on_card(X), on_card(np.float32([2]))).cpu().tolist() == (X * 2).tolist()
    assert (
        qw.quantize_linear(on_card(X), 0.5, dtype="int4").cpu().tolist()
        == qw.quantize_linear(X, 0.5, dtype="int4").tolist()
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("place", [slice(1, 49), slice(0, 37), slice(64, None), slice(3, None, 2)], ids=str)
@pytest.mark.parametrize("op", ["scale", "layer_norm", "dynamic_quantize"])
def test_views_that_are_misaligned_or_unpadded(qw, op, place, dtype):
    """The card faults on an access that is misaligned, or that passes the end of the 101 elements."""
    x = values(dtype, 101)
    for name, found in qw.run(op, on_card(x)[place]).items():
        oracle.assert_same_bits(found.cpu().numpy(), qw.run(op, x[place])[name])


@pytest.mark.parametrize("place", [slice(16, 48), slice(1, 33), slice(16, 37)], ids=str)
def test_out_is_written_and_its_neighbours_are_not(qw, place):
    whole, expected = torch.zeros(64, device="cuda"), np.zeros(64, np.float32)
    expected[place] = 3
    out = whole[place]
    assert qw.scale(torch.ones(len(out), device="cuda"), 3, out=out) is out
    assert whole.cpu().tolist() == expected.tolist()
    assert qw.scale(out, 2, out=out) is out and whole.cpu().tolist() == (2 * expected).tolist()


@pytest.mark.parametrize("awaited", [False, True])
def test_work_is_in_order_with_the_callers_stream(qw, awaited):
    client = AsyncClient.local("cuda") if awaited else qw
    source, x = on_card(X), torch.zeros(X.shape, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.copy_(source)  # Only queued, as is what follows the call.
        y = asyncio.run(client.scale(x, 2)) if awaited else client.scale(x, 2)
        x.zero_()
        assert y.cpu().tolist() == (X * 2).tolist()


def test_values_on_the_card_are_refused_as_others_are(qw):
    with pytest.raises(ArgumentError, match="x holds NaN"):
        qw.quantize_linear(on_card(X * np.nan), 1)
    with pytest.raises(ArgumentError, match=r"scale holds 0\.0"):
        qw.quantize_linear(on_card(X), on_card(WEIGHT * 0 + 0), axis=1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_that_cuda_is_lost(qw):
    if not (child := os.fork()):
        try:
            qw.scale(X)
        except StartError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_results_on_the_host_are_not_pinned(qw):
    assert not torch.from_numpy(qw.scale(X)).is_pinned()
