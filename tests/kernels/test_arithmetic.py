"""The manual's promises about rounding, saturation and extreme values."""

import ml_dtypes
import numpy as np
import pytest

from quantwire_kernels.engine.sample_calls import make_call
from quantwire_protocol.tensor import Tensor
from tests.support import oracle
from tests.support.oracle import assert_same_bits, dtype_of, wide
from tests.support.strategies import values

ALL_HALVES = np.arange(65536, dtype=np.uint16)
MAX = np.finfo(np.float32).max


def f32(data):
    return np.array(data, np.float32)


def test_a_large_mean_does_not_swamp_the_variance(local):
    y = local("layer_norm", f32([40000, 40001, 40002, 40003]))
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


@pytest.mark.parametrize("width", [1, 3, 1000, 20_001])
def test_a_constant_row_normalises_to_the_bias(local, width):
    constants = f32([40000.3, -1e-30, 0.1, 7e19, -MAX, MAX])
    bias = values("float32", width)
    outputs = local.run("layer_norm", np.repeat(constants[:, None], width, 1), bias=bias, return_stats=True)
    np.testing.assert_array_equal(outputs["y"], np.tile(bias, (6, 1)))
    np.testing.assert_array_equal(outputs["mean"], constants)
    np.testing.assert_array_equal(outputs["variance"], 0)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "l2_normalize"])
@pytest.mark.parametrize("width", [5, 300, 17_000])
def test_norms_survive_squares_that_overflow(local, op, width):
    x = values("float32", (4, width)) * f32([[1e20], [1], [5e37], [1e18]])
    oracle.assert_matches(local.run(op, x), op, x)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "l2_normalize"])
@pytest.mark.parametrize("width", [15, 16, 300, 17_000])
@pytest.mark.parametrize("epsilon", [0, 1e-30, 1e-44])
def test_norms_survive_squares_that_vanish(local, op, width, epsilon):
    x = values("float32", (6, width)) * f32([[1e-25], [1], [1e-43], [1e-20], [1e-13], [0]])
    epsilon = float(np.float32(epsilon))
    oracle.assert_matches(local.run(op, x, epsilon=epsilon), op, x, epsilon=epsilon)


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "l2_normalize"])
def test_float64_norms_at_both_ends_of_the_range(local, op):
    x = np.array([[3.0, -4, 0, 7]])
    found = local(op, x * np.array([[2.0**-1074], [2.0**-600], [1], [2.0**600], [2.0**1021]]), epsilon=0)
    np.testing.assert_allclose(found, oracle.run(op, x, epsilon=0)["y"].repeat(5, 0), rtol=1e-14)
    tiny = local(op, x * 1e-200, epsilon=1e-4)
    np.testing.assert_allclose(tiny, (x - 1.5 * (op == "layer_norm")) * (1e-196 if op == "l2_normalize" else 1e-198))


@pytest.mark.parametrize(
    ("dtype", "start"), [("int32", 1_700_000_001), ("uint32", 2**32 - 3), ("int64", 2**63 - 3), ("int64", -(2**63))]
)
def test_wide_integers_keep_their_differences(local, dtype, start):
    x = np.array([start, start + 1, start + 2], dtype)
    outputs = local.run("layer_norm", x, epsilon=0, out_dtype="float64", return_stats=True)
    np.testing.assert_allclose(outputs["y"], [-(1.5**0.5), 0, 1.5**0.5], rtol=1e-14)
    assert (outputs["mean"], outputs["variance"]) == (np.float32(start + 1), np.float32(2 / 3))


@pytest.mark.parametrize("width", [3, 100, 17_000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_constant_row_is_the_bias_without_an_epsilon_too(local, width, dtype):
    x, bias = np.repeat(np.array([[0], [1e-30], [7.3], [MAX]], dtype), width, 1), values(dtype, width)
    np.testing.assert_array_equal(local("layer_norm", x, bias=bias, epsilon=0), np.tile(bias, (4, 1)))


@pytest.mark.parametrize("start", [0, 100])
def test_outliers_cost_a_norm_no_accuracy(local, start):
    x = values("float32", (2, 20_000))
    x[0, start : start + 64] += 1e4
    x[1] = np.sort(x[1]) + 1e3
    oracle.assert_matches(local.run("layer_norm", x, return_stats=True), "layer_norm", x, return_stats=True)


@pytest.mark.parametrize(
    ("x", "arguments", "expected"),
    [
        ([0.25, 0.75, 1.25, 1.75], {"scale": 0.5}, [0, 2, 2, 4]),
        ([4.6875], {"scale": 1.875}, [2]),
        ([0.5], {"scale": 1, "zero_point": 1}, [1]),
        ([3e9, -3e9, np.inf, -np.inf], {"scale": 1}, [127, -128, 127, -128]),
        ([3e9, -3e9, np.inf], {"scale": 1, "zero_point": 7, "dtype": "uint16"}, [65535, 0, 65535]),
        ([1000, -np.inf, np.nan], {"scale": 1, "dtype": "float8_e4m3fn"}, [448, -448, np.nan]),
        ([1e6, np.inf], {"scale": 1, "dtype": "float8_e5m2"}, [57344, 57344]),
    ],
)
def test_rounding_and_saturation(local, x, arguments, expected):
    np.testing.assert_array_equal(wide(local("quantize_linear", f32(x), **arguments)), expected)


@pytest.mark.parametrize("source", ["float16", "bfloat16"])
@pytest.mark.parametrize("target", [*oracle.QUANTIZED, "float16", "bfloat16"])
def test_every_narrowing_agrees_with_ml_dtypes(local, source, target):
    x = ALL_HALVES.view(dtype_of(source))
    with np.errstate(all="ignore"):
        if target in oracle.FLOATS:
            found, expected = (
                local("scale", x, bias=-0.0, out_dtype=target),
                x.astype(np.float32).astype(dtype_of(target)),
            )
        else:
            x = x if "float8" in target else x[~np.isnan(x.astype(np.float32))]
            clipped = np.clip(x.astype(np.float32), *oracle.limits(target))
            expected = (np.rint(clipped).astype(np.int32) if "int" in target else clipped).astype(dtype_of(target))
            found = local("quantize_linear", x, scale=1, dtype=target)
    assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", oracle.QUANTIZED)
def test_every_code_widens_as_in_ml_dtypes(local, dtype):
    count = 16 if "t4" in dtype else 65536 if "16" in dtype else 256
    x = np.arange(count).astype(f"u{dtype_of(dtype).itemsize}").view(dtype_of(dtype))
    assert_same_bits(local("dequantize_linear", x, scale=1, zero_point=0), x.astype(np.float32))


def test_every_e8m0_scale(local):
    codes = np.arange(256, dtype=np.uint8)
    y = local("dequantize_linear", np.ones(256, np.int8), scale=codes, scale_dtype="float8_e8m0fnu")
    assert_same_bits(y, codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32))


def test_the_sign_of_a_zero_bias_counts(local):
    assert [np.signbit(local("scale", f32([-0.0]), bias=bias))[0] for bias in (0.0, -0.0)] == [False, True]


def test_float64_is_rounded_once(local):
    x = np.array([1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40])
    assert wide(local("scale", x, out_dtype="bfloat16"))[0] == 1 + 2**-7
    assert wide(local("scale", x, out_dtype="float16"))[1] == 1 + 2**-10


def test_nibbles_have_a_fixed_order(local):
    call = make_call("quantize_linear", x=f32([1, -2, 3]), scale=1, dtype="int4")
    assert local.engine.run(call)[0]["y"].data.tobytes() == b"\xe1\x03"
    assert Tensor.from_numpy(np.array([1, -2, 3], ml_dtypes.int4)).data.tobytes() == b"\xe1\x03"
    packed = np.array([[0xE1, 0x03]], np.uint8)
    assert local("dequantize_linear", packed, x_dtype="int4", scale=1).tolist() == [[1, -2, 3, 0]]
    words = np.array([[0x76543210]], np.int32)
    assert local("dequantize_linear", words, x_dtype="uint4", scale=1, zero_point=8).tolist() == [list(range(-8, 0))]


def test_uint16_is_relabelled_as_bfloat16(local):
    y = local("scale", np.array([0x3FC0], np.uint16), x_dtype="bfloat16", scale=2)
    assert_same_bits(y, np.array([3], ml_dtypes.bfloat16))


def test_scales_that_are_stored_as_x_is_are_relabelled_with_it(local):
    x, scales = np.uint16([[0x3FC0]]), np.uint16([0x4000])
    assert wide(local("per_channel_scale", x, scales=scales, x_dtype="bfloat16")).tolist() == [[3]]


@pytest.mark.parametrize("container", ["int8", "int16", "uint16", "uint32", "int64"])
def test_any_integer_may_hold_nibbles(local, container):
    words = np.frombuffer(bytes.fromhex("1032547698badcfe"), container)
    assert local("dequantize_linear", words, x_dtype="uint4", scale=1).tolist() == list(range(16))


def test_a_block_that_is_far_longer_than_x_costs_no_more_than_x(local):
    x = f32([1, -2, 3])
    oracle.assert_matches(local.run("dynamic_quantize", x, block_size=2**31 - 1), "dynamic_quantize", x, block_size=4)


def test_a_short_edge_block_takes_the_last_scale_row(local):
    scale = np.arange(1, 11, dtype=np.float32).reshape(5, 2)
    y = local("dequantize_linear", np.ones((576, 256), ml_dtypes.float8_e4m3fn), scale=scale, block_size=[128, 128])
    assert (y[512:, :128] == 9).all() and (y[512:, 128:] == 10).all() and (y[511, :128] == 7).all()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint4"])
@pytest.mark.parametrize("how", [{}, {"block_size": 16}, {"block_size": [5, 7]}, {"per_tensor": True}])
def test_a_square_matrix_comes_back_within_half_a_step(local, dtype, how):
    x = values("float32", (40, 40)) * np.geomspace(0.01, 100, 40, dtype=np.float32)[:, None]
    quantized = local.run("dynamic_quantize", x, dtype=dtype, **how)
    blocks = {"block_size": how["block_size"]} if "block_size" in how else {}
    back = local("dequantize_linear", quantized.pop("y"), **quantized, **blocks)
    assert (np.abs(back - x) <= 0.5001 * oracle.spread(quantized["scale"], x.shape, **blocks)).all()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float8_e4m3fn"])
@pytest.mark.parametrize("how", [{}, {"block_size": [2, 2]}])
def test_dynamic_scales_of_extreme_groups(local, dtype, how):
    rows = f32([[0, -0.0], [1e-45, 0], [MAX, -MAX], [1, np.nan], [-np.inf, 1], [-np.nan, 2], [1, 2]])
    x = np.repeat(rows, 2, axis=0) if how else rows
    outputs = local.run("dynamic_quantize", x, dtype=dtype, **how)
    scale = outputs["scale"][:, 0]
    assert scale[0] == 1
    assert (np.isfinite(scale[1:3]) & (scale[1:3] > 0)).all()
    assert np.isnan(scale[3:6]).all()
    assert wide(outputs["y"])[-1, 1] == oracle.limits(dtype)[1]


@pytest.mark.parametrize("dtype", ["int64", "int32", "int16", "uint16", "int8", "uint8", "int4", "uint4"])
def test_integer_scale_is_exact_and_wraps(local, dtype):
    info = ml_dtypes.iinfo(dtype_of(dtype))
    given = [int(info.min), 0, 3, int(info.max) - 1]
    period = int(info.max) - int(info.min) + 1
    y = local("scale", np.array(given, dtype_of(dtype)), scale=2**53 + 3, bias=-7, x_dtype=dtype)
    assert y.dtype == dtype_of(dtype)
    assert y.astype(np.int64).tolist() == [
        (v * (2**53 + 3) - 7 - int(info.min)) % period + int(info.min) for v in given
    ]


def test_fractional_scale_of_integers(local):
    x = np.array([16_777_217, -5], np.int32)
    assert local("scale", x, scale=0.5, out_dtype="float64").tolist() == [8_388_608.5, -2.5]
    assert local("scale", x, scale=-2.9, bias=1.9, truncate=True).tolist() == [-33_554_433, 11]
