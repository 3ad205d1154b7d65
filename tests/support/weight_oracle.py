"""The two weight ops in NumPy, written from each format's own description."""

import ml_dtypes
import numpy as np

from tests.support.oracle import dtype_of, saturated, spread, wide

F32, E4M3, E2M1 = np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
BLOCKS = {"fp8-block": [128, 128], "bnb-4bit": 64, "bnb-nested": 256}
BLOCKS |= dict.fromkeys(["w4a16", "w4a16-asym", "gptq", "gptq-v2", "awq"], 128)
BLOCKS |= dict.fromkeys(["nvfp4", "modelopt-nvfp4"], 16) | dict.fromkeys(["mxfp4", "gpt-oss"], 32)


def blocks_for(format, block_size, width):
    size = block_size or BLOCKS.get(format, width)
    return [1, size] if isinstance(size, int) else [1, *size][-2:]


def nibbles(words):
    """Along the last axis, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)


def packed(codes, container):
    codes = np.pad(codes.astype(np.uint8), [(0, 0), (0, -codes.shape[1] % (2 * np.dtype(container).itemsize))])
    return np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4).view(container)


def _each(values, shape, blocks):
    return spread(values, shape, block_size=blocks).astype(F32)


def _searched(scaled):
    sizes = np.abs(scaled).reshape(len(scaled), -1, 16, 1)
    first = saturated(sizes.max(2, keepdims=True) / F32(6), "float8_e4m3fn").view(np.uint8).astype(int)
    scales = np.clip(first + np.arange(-2, 7), 1, 126).astype(np.uint8).view(E4M3).astype(F32)
    ratios = sizes * (1 / scales)
    changes = np.rint((ratios - saturated(ratios, "float4_e2m1fn").astype(F32)) * 256) / 256
    best = ((changes**2).sum(2, keepdims=True) * scales**2).argmin(3, keepdims=True)
    return np.take_along_axis(scales, best, 3)[:, :, 0, 0].astype(E4M3)


def _stored(x, format, blocks, global_scale, signed_scales):
    def rounded(values):
        return values.astype(x.dtype).astype(F32)

    values, least = x.astype(F32), F32(2.0**-24 if x.dtype == np.float16 else 2.0**-126)
    low, high = np.minimum(values, 0), np.maximum(values, 0)
    for axis, block in enumerate(blocks):
        starts = np.arange(0, x.shape[axis], block)
        low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
    peak, zero = np.maximum(-low, high), {"w4a16": 8, "w8a16": 128}.get(format, 0)
    if format == "nvfp4":
        scale = _searched(values * F32(global_scale))
        step = scale.astype(F32) / F32(global_scale)
    elif format == "mxfp4":
        fraction, exponent = np.frexp(peak)
        scale = np.where(peak, np.maximum(124 + exponent + (fraction >= 0.875), 0), 0).astype(np.uint8)
        step = np.ldexp(F32(1), scale.astype(int) - 127)
    else:
        end = {"w4a16": 8 if signed_scales else 7.5, "w8a8": 127.5, "w8a16": 127.5}.get(format, 448)
        step = rounded(np.maximum(rounded(high - low) / 15 if format == "w4a16-asym" else peak / F32(end), least))
        step = np.where(high > -low, -step, step) if signed_scales else step
        scale = step.astype(x.dtype)
    ratios, further = values / _each(step, x.shape, blocks), {}
    if format == "w4a16-asym":
        zeros = np.clip(np.rint(rounded(-8 - rounded(low / step))), -8, 7) + 8
        zero, further = _each(zeros, x.shape, blocks), {"zero_point": packed(zeros.T, np.int32).T}
    if "fp8" in format:
        y = saturated(ratios, "float8_e4m3fn")
    elif "fp4" in format:
        y = packed(saturated(ratios, "float4_e2m1fn").view(np.uint8), np.uint8)
    elif "w4" in format:
        y = packed(np.clip(np.rint(ratios) + zero, 0, 15), np.int32)
    else:
        y = saturated(ratios, "int8") if format == "w8a8" else saturated(np.rint(ratios) + zero, "uint8").view(np.int32)
    return {"y": y, "scale": scale} | further


def encode_weight(x, format, block_size=None, global_scale=None, signed_scales=False):
    if "float" in format:
        stored = {"y": (decoded := x.astype(F32).astype(dtype_of(format)))}
    else:
        stored = _stored(x, format, blocks_for(format, block_size, x.shape[1]), global_scale, signed_scales)
        y, *others = stored.values()
        decoded = decode_weight(
            y, format, *others, block_size=block_size, global_scale=global_scale, out_dtype=x.dtype
        )["y"]
    squares = {"mean_square": wide(x) ** 2, "mean_square_error": (wide(decoded) - wide(x)) ** 2}
    return stored | {name: each.mean(1).astype(F32) for name, each in squares.items()}


def _elements(x, format, table):
    if "fp4" in format or format == "gpt-oss":
        return nibbles(x).view(E2M1)
    if format == "awq":
        return nibbles(x).reshape(len(x), -1, 8)[..., [0, 4, 1, 5, 2, 6, 3, 7]].reshape(len(x), -1).T
    if format == "bnb-4bit":
        return table[np.stack([x >> 4, x & 15], -1).reshape(1, -1)]
    if format == "bnb-nested":
        return table[x.reshape(1, -1)]
    if "gptq" in format:
        return nibbles(x.T)
    return nibbles(x) if "w4" in format else x.view(np.uint8) if format == "w8a16" else x


def decode_weight(
    x,
    format,
    scale,
    zero_point=None,
    block_size=None,
    global_scale=None,
    group_index=None,
    table=None,
    width=None,
    out_dtype=None,
):
    elements = _elements(x, format, table).astype(F32)
    count = elements.size // (width or 1) * (width or 1) if table is not None else width
    elements, zero = elements[:, :count], {"w4a16": 8, "w8a16": 128}.get(format, 0)
    blocks = blocks_for(format, block_size, elements.shape[1])
    counts = [-(-size // block) for size, block in zip(elements.shape, blocks, strict=True)]
    step = np.ldexp(F32(1), scale.astype(int) - 127) if format in ("mxfp4", "gpt-oss") else scale.astype(F32)
    step = (step.T if format in ("gptq", "gptq-v2", "awq") else step).reshape(counts)
    if global_scale:
        step = step / F32(global_scale) if format == "nvfp4" else step * F32(global_scale)

    def each(values):
        return _each(values, elements.shape, blocks) if group_index is None else values[:, group_index].astype(F32)

    if format == "awq":
        zero = each(_elements(zero_point, format, None))
    elif zero_point is not None:
        words = zero_point.T if format == "w4a16-asym" else zero_point + np.int32(0x11111111 * (format == "gptq"))
        zero = each(nibbles(words).T[: len(elements)])
    y = (elements - zero) * each(step) * F32(1 / 127 if format == "bnb-int8" else 1)
    y = y.T if format == "gpt-oss" else y.reshape(-1, width or y.shape[1])
    return {"y": y.astype(dtype_of(out_dtype or (scale.dtype if scale.dtype.itemsize > 1 else "float32")))}
