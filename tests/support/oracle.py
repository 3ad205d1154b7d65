"""Each op in NumPy, written from the manual and sharing nothing with the planner.

Norms are in float64. The other ops are exact, so each float64 step is rounded as the manual says; for these
operations that equals computing in float32.
"""

import ml_dtypes
import numpy as np

FLOATS = ["float32", "float16", "bfloat16", "float64"]
STATS = ["min", "max", "mean", "variance"]
QUANTIZED = ["int8", "uint8", "int16", "uint16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, str(name), name))


def limits(name):
    info = (ml_dtypes.iinfo if "int" in str(name) else ml_dtypes.finfo)(dtype_of(name))
    return float(info.min), float(info.max)


def wide(array):
    return np.asarray(array).astype(np.float64)


def working(x):
    work = np.float64 if x.dtype == np.float64 else np.float32
    return lambda values: wide(wide(values).astype(work))


def narrowed(values, dtype):
    """Rounds once: ml_dtypes goes through float32, so a tie made there is pushed back toward the true value."""
    values, dtype = np.asarray(values), dtype_of(dtype)
    if dtype.itemsize >= 4:
        return values.astype(dtype)
    single = values.astype(np.float32)
    inexact_even = (single != values) & (single.view(np.uint32) % 2 == 0) & np.isfinite(values)
    toward = np.where(values > single, np.inf, -np.inf).astype(np.float32)
    return np.where(inexact_even, np.nextafter(single, toward), single).astype(dtype)


def saturated(values, dtype):
    clipped = np.clip(values, *limits(dtype))
    if "int" in dtype:
        return np.asarray(np.rint(np.nan_to_num(clipped))).astype(np.int32).astype(dtype_of(dtype))
    return narrowed(np.nan_to_num(clipped) if "float4" in dtype else clipped, dtype)


def spread(values, shape, axis=None, block_size=None):
    """A scale or zero point with one value for each element, or broadcast to them."""
    values = wide(values)
    if values.size == 1:
        return values.reshape(())
    if block_size is not None:
        for each, block in enumerate(blocks_of(block_size, len(shape), axis)):
            values = values.take(np.arange(shape[each]) // block, each)
        return values
    if values.ndim == 1 and len(shape) > 1:
        return values.reshape([-1 if each == axis % len(shape) else 1 for each in range(len(shape))])
    return values


def blocks_of(block_size, rank, axis=None):
    if isinstance(block_size, int):
        return [block_size if each == (-1 if axis is None else axis) % rank else 1 for each in range(rank)]
    return [1] * (rank - len(block_size)) + list(block_size)


def scale(x, scale=1, bias=0, bias_after_scale=True, out_dtype=None):
    r = working(x)
    y = r(r(wide(x) * r(scale)) + r(bias)) if bias_after_scale else r(r(wide(x) + r(bias)) * r(scale))
    return {"y": narrowed(y, out_dtype or x.dtype)}


def per_channel_scale(x, scales, axis=-1, out_dtype=None):
    r = working(x)
    return {"y": narrowed(r(wide(x) * r(spread(scales, x.shape, axis))), out_dtype or x.dtype)}


def dequantize(x, scale=1, shift=0, out_dtype="float32"):
    r = working(x)
    return {"y": narrowed(r(r(wide(x) - r(shift)) / r(scale)), out_dtype)}


def _over(parameter, shape, default):
    if parameter is None:
        return default
    return wide(parameter).reshape(shape) if parameter.shape == (np.prod(shape),) else wide(parameter)


def _mean(values, axes):
    return values.sum(axes, keepdims=True) / np.prod([values.shape[axis] for axis in axes])


def _divided(values, spread):
    return values / np.where(spread == 0, 1, spread)


def layer_norm(x, weight=None, bias=None, begin_norm_axis=-1, epsilon=1e-5, return_stats=False, out_dtype=None):
    first = begin_norm_axis % x.ndim
    axes, shape = tuple(range(first, x.ndim)), x.shape[first:]
    mean = _mean(wide(x), axes)
    variance = _mean((wide(x) - mean) ** 2, axes)
    y = _divided(wide(x) - mean, np.sqrt(variance + epsilon)) * _over(weight, shape, 1) + _over(bias, shape, 0)
    stats = {"mean": mean, "variance": variance} if return_stats else {}
    kind = np.float64 if x.dtype == np.float64 else np.float32
    return {"y": narrowed(y, out_dtype or x.dtype)} | {
        k: v.reshape(x.shape[:first]).astype(kind) for k, v in stats.items()
    }


def rms_norm(x, weight=None, begin_norm_axis=-1, epsilon=1e-5, out_dtype=None):
    first = begin_norm_axis % x.ndim
    spread = np.sqrt(_mean(wide(x) ** 2, tuple(range(first, x.ndim))) + epsilon)
    y = _divided(wide(x), spread) * _over(weight, x.shape[first:], 1)
    return {"y": narrowed(y, out_dtype or x.dtype)}


def l2_normalize(x, epsilon=1e-12, out_dtype=None):
    length = np.sqrt((wide(x) ** 2).sum(-1, keepdims=True)) if x.ndim else np.abs(wide(x))
    return {"y": narrowed(_divided(wide(x), np.maximum(length, epsilon)), out_dtype or x.dtype)}


def quantize_linear(x, scale, zero_point=0, axis=None, block_size=None, dtype="int8"):
    r = working(x)
    ratio = r(wide(x) / r(spread(scale, x.shape, axis, block_size)))
    if "int" in dtype:
        ratio = np.rint(ratio) + spread(zero_point, x.shape, axis, block_size)
    return {"y": saturated(ratio, dtype)}


def dequantize_linear(x, scale, zero_point=0, axis=None, block_size=None, out_dtype=None):
    r = working(x)
    y = r(r(wide(x) - spread(zero_point, x.shape, axis, block_size)) * r(spread(scale, x.shape, axis, block_size)))
    own = str(getattr(scale, "dtype", ""))
    return {"y": narrowed(y, out_dtype or (own if own in FLOATS else "float32"))}


def dynamic_quantize(x, dtype="int8", block_size=None, per_tensor=False, symmetric=None):
    r = working(x)
    values = wide(x).reshape(x.shape or (1,))
    if per_tensor:
        blocks = [None] * values.ndim
    else:
        blocks = blocks_of(block_size, values.ndim) if block_size else [1] * (values.ndim - 1) + [None]
    low, high = np.minimum(values, 0), np.maximum(values, 0)
    for axis, block in enumerate(blocks):
        if block is None:
            low, high = low.min(axis, keepdims=True, initial=0), high.max(axis, keepdims=True, initial=0)
        else:
            starts = np.arange(0, values.shape[axis], block)
            low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
    least, most = limits(dtype)
    symmetric = not dtype.startswith("u") if symmetric is None else symmetric
    found = r(np.maximum(high, -low) / most if symmetric else r(high - low) / (most - least))
    scales = np.where(high == low, 1, np.maximum(found, 2.0**-126)).astype(np.float32)
    zero_points = np.zeros_like(low) if symmetric else np.rint(np.clip(r(least - r(low / scales)), least, most))
    sizes = [block or max(size, 1) for block, size in zip(blocks, values.shape, strict=True)]
    y = quantize_linear(x.reshape(values.shape), scales, zero_points, None, sizes, dtype)["y"].reshape(x.shape)
    shape = () if per_tensor or not x.ndim else scales.shape
    further = {} if symmetric else {"zero_point": saturated(zero_points, dtype).reshape(shape)}
    return {"y": y, "scale": scales.reshape(shape)} | further


def cast(x, out_dtype):
    return {"y": narrowed(wide(x), out_dtype)}


def truncate_dim(x, size, out_dtype=None):
    return cast(x[..., :size], out_dtype) if out_dtype else {"y": x[..., :size]}


def stats(x, axis=-1, per_tensor=False):
    others = None if per_tensor else tuple(each for each in range(x.ndim) if each != axis % x.ndim)
    found = {name: getattr(wide(x), name[:3] if name == "variance" else name)(others) for name in STATS}
    return {
        name: np.asarray(each + 0.0, np.float64 if x.dtype == np.float64 else np.float32)
        for name, each in found.items()
    }


def _ranges(*bounds):
    low, high = (wide(each).astype(np.float32).reshape(-1 if np.size(each) != 1 else ()) for each in bounds)
    return low, (high - low) / np.float32(255)


def quantize_range(x, min, max, dtype="int8"):
    r, (low, step) = working(x), _ranges(min, max)
    codes = np.clip(np.floor(r(r(wide(x) - low) / np.where(step == 0, 1, step))), 0, 255)
    return {"y": np.asarray(codes - 128 * (dtype == "int8")).astype(dtype)}


def dequantize_range(x, min, max, out_dtype="float32"):
    r, (low, step) = working(x), _ranges(min, max)
    return {"y": narrowed(r(low + r((wide(x) + 128 * (x.dtype == np.int8) + 0.5) * step)), out_dtype)}


def binarize(x, threshold=0):
    return {"y": np.packbits(wide(x) > working(x)(threshold), axis=-1)}


def run(op, x, **arguments):
    from tests.support import weight_oracle  # It builds on this one.

    with np.errstate(all="ignore"):
        return (globals() | vars(weight_oracle))[op](x, **arguments)


def assert_same_bits(found, expected):
    """Any NaN stands for any other."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        got, want = (each if each.dtype.kind in "iu" else wide(each) for each in (found, expected))
    np.testing.assert_array_equal(got, want)
    numbers = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got)[numbers], np.signbit(want)[numbers])


# Relative, and absolute for results of about 1: a step of the dtype, plus the error of float32 sums.
TOLERANCE = {"float64": 1e-11, "float32": 4e-6, "float16": 1e-3, "bfloat16": 8e-3}


def assert_close(found, expected, work="float32"):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    tolerance = max(TOLERANCE[str(expected.dtype)], TOLERANCE[work])
    np.testing.assert_allclose(wide(found), wide(expected), rtol=tolerance, atol=max(TOLERANCE[work], tolerance / 1000))


def assert_matches(outputs, op, x, **arguments):
    expected = run(op, x, **arguments)
    assert list(outputs) == list(expected)
    for name, found in outputs.items():
        if name.startswith("mean_square"):
            np.testing.assert_allclose(found, expected[name], 1e-5)
        elif "norm" in op or (op == "stats" and name in ("mean", "variance")):
            assert_close(found, expected[name], "float64" if x.dtype == np.float64 else "float32")
        else:
            assert_same_bits(found, expected[name])
