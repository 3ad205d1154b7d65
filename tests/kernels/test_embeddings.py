"""The ops that shrink embeddings, on every back end."""

import numpy as np
import pytest
from sentence_transformers import quantize_embeddings

from quantwire import ArgumentError
from quantwire_kernels.binding import Binding
from quantwire_kernels.engine.sample_calls import make_call
from quantwire_kernels.planning.planner import make_plan
from tests.support import oracle
from tests.support.server import ROOT
from tests.support.strategies import values

MINILM = np.load(ROOT / "tests" / "embeddings" / "minilm.npy")


def hard_cases():
    yield MINILM, MINILM
    yield MINILM[:8] * 3, MINILM[8:]  # Out of range.
    constant = MINILM[:, :131].copy()
    constant[:, ::5], constant[:, 1::5] = 0.25, 0
    yield constant, constant
    yield np.where(MINILM[:5, :131] > 0.08, np.inf, MINILM[:5, :131] - 1), constant
    yield MINILM[:, :7].astype(np.float16), MINILM[:, :7]
    yield MINILM[:, :9].astype(np.float64) / 1.1, MINILM[:, :9]


@pytest.mark.parametrize("case", range(6))
def test_the_bytes_of_sentence_transformers(local, case):
    x, corpus = list(hard_cases())[case]
    ranges = local.run("stats", corpus)
    for dtype in ("int8", "uint8"):
        found = local("quantize_range", x, min=ranges["min"], max=ranges["max"], dtype=dtype)
        oracle.assert_same_bits(found, quantize_embeddings(x, dtype, calibration_embeddings=corpus))
    oracle.assert_same_bits(local("binarize", x), quantize_embeddings(x, "ubinary"))


def test_the_order_of_bits_and_what_is_above_zero(local):
    probe = np.float32([1, -1, -1, -1, -1, -1, -1, -1, 0, -0.0, np.nan, 1e-45, -1, -1, -1, np.inf, 1])
    assert local("binarize", probe).tobytes() == b"\x80\x11\x80"
    assert local(
        "binarize", np.float32([np.inf, 3e38, 2e-45]), threshold=np.float32([np.inf, -3e38, 1e-45])
    ).tolist() == [64]


def test_a_constant_column_decodes_to_its_value(local):
    low, high = np.float32([0.3, -1]), np.float32([0.3, 254])
    assert local("dequantize_range", np.uint8([[0, 0], [200, 255]]), min=low, max=high).tolist() == [
        [low[0], -0.5],
        [low[0], 254.5],
    ]


def test_cast_keeps_negative_zero_and_rounds_once(local):
    x = np.float64([-0.0, 1 + 2**-11 + 2**-40, 1e5])
    oracle.assert_same_bits(local("cast", x, out_dtype="float16"), np.float16([-0.0, 1 + 2**-10, np.inf]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((1100, 801), {}),
        ((200_001, 3), {}),
        ((700, 301), {"per_tensor": True}),
        ((5, 140_001), {"axis": 0}),
        ((601, 7, 11), {"axis": 1}),
        ((3, 7, 1100), {"axis": 1}),
    ],
)
def test_stats_over_many_bands(local, dtype, shape, arguments):
    shape = (shape[0] // 2 + 1, *shape[1:]) if local.is_slow else shape
    x = (values("float32", shape) + 50).astype(oracle.dtype_of(dtype))
    oracle.assert_matches(local.run("stats", x, **arguments), "stats", x, **arguments)


def test_stats_where_nan_or_a_large_mean_could_spoil_more_than_their_own(local):
    x = values("float32", (600, 8))
    x[599, 0], x[0, 1], x[3, 2], x[0, 3], x[:, 4], x[:, 5] = np.nan, -np.nan, np.inf, -np.inf, 0.1, x[:, 5] + 1e6
    x[:, 6], x[:, 7] = np.copysign(0, x[:, 6]), x[:, 7] * 1e18
    found = local.run("stats", x)
    oracle.assert_matches(found, "stats", x)
    assert found["variance"][4] == 0 and found["mean"][4] == x[0, 4]


@pytest.mark.parametrize(("width", "size"), [(768, 256), (100, 33), (3000, 2047)])
def test_truncating_normalising_and_quantizing_read_x_once(local, width, size):
    x, bound = values("float32", (20 if local.is_slow else 700, width)), np.full(size, 0.2, np.float32)
    steps = [{"op": "truncate_dim", "size": size}, {"op": "l2_normalize"}]
    unit = local("chain", x, steps=steps)
    oracle.assert_close(unit, oracle.l2_normalize(x[:, :size])["y"])
    for last, small_passes in (({"op": "quantize_range", "min": -bound, "max": bound}, 1), ({"op": "binarize"}, 0)):
        plan = make_plan(make_call("chain", x=x, steps=[*steps, last]))
        assert len(plan.passes) == 1 + small_passes and Binding(plan).scratch_bytes <= 8 * size + 256
        given = {name: value for name, value in last.items() if name != "op"}
        oracle.assert_matches(local.run("chain", x, steps=[*steps, last]), last["op"], unit, **given)


def test_stats_takes_little_scratch():
    x = np.empty((20_000, 768), np.float32)
    for arguments in ({}, {"axis": 0}, {"per_tensor": True}):
        assert Binding(make_plan(make_call("stats", x=x, **arguments))).scratch_bytes <= x.nbytes // 4


X = values("float32", (2, 3))


@pytest.mark.parametrize(
    ("op", "x", "arguments", "cause"),
    [
        ("quantize_range", X * np.nan, {"min": 0, "max": 1}, "x holds NaN"),
        ("quantize_range", X, {"min": 2, "max": 1}, "min is 2.0 and max is 1.0"),
        ("quantize_range", X, {"min": np.float32([0, 2, 0]), "max": 1}, "at position 1"),
        ("quantize_range", X, {"min": 0, "max": np.float32([1, 1, np.nan])}, "max is nan"),
        ("quantize_range", X, {"min": -3e38, "max": 3e38}, "finite"),
        ("quantize_range", X, {"min": np.float32([0, 0]), "max": 1}, r"min has shape \[2\]; expected \[3\]"),
        ("quantize_range", X.astype(np.int8), {"min": 0, "max": 1}, "x is int8"),
        ("dequantize_range", X.astype(np.int8), {"min": 2, "max": 1}, "min is 2.0"),
        ("dequantize_range", X, {"min": 0, "max": 1}, "expected int8 or uint8"),
        ("binarize", X, {"threshold": np.float32([0, np.nan, 0])}, "threshold holds NaN"),
        ("binarize", X[0, 0, ...], {}, "x has no axes"),
        ("truncate_dim", X, {"size": 4}, "expected at most 3"),
        ("truncate_dim", X, {"size": 0}, "size is 0"),
        ("stats", X[:0], {}, "nothing to reduce over"),
        ("stats", X, {"axis": 0, "per_tensor": True}, "conflicts"),
        ("cast", X, {}, "out_dtype is missing"),
        ("chain", X, {"steps": [{"op": "stats"}, {"op": "scale"}]}, "only the last step may"),
    ],
)
def test_what_is_refused(local, op, x, arguments, cause):
    local("quantize_range", X, min=1, max=2)
    with pytest.raises(ArgumentError, match=cause):
        local.run(op, x, **arguments)
