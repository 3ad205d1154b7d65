"""Random but valid calls."""

from math import prod
from typing import get_args

import numpy as np
from hypothesis import strategies as st

from quantwire_protocol.weights import ReadFormat, TargetFormat
from tests.support import weight_oracle
from tests.support.oracle import FLOATS, QUANTIZED, blocks_of, dtype_of, limits

# Empty, single, primes, and each side of a vector (16, 128), a CPU tile (1024, 2048) and a GPU tile.
WIDTHS = [0, 1, 2, 3, 7, 15, 16, 17, 31, 64, 127, 128, 129, 257, 384, 1023, 1024, 1025, 2049, 4099]
BLOCKS = [1, 2, 3, 7, 16, 32, 100, 128]
NUMBERS = [1, -2.3, 0.003, 0.5, 127, 1e-3]


def values(dtype, shape, seed=0, positive=False):
    generator = np.random.default_rng(seed)
    if "int" in dtype:
        least, most = limits(dtype)
        return np.asarray(generator.integers(max(least, -(2**31)), min(most, 2**31 - 1), shape, endpoint=True)).astype(
            dtype_of(dtype)
        )
    drawn = np.asarray(generator.standard_normal(shape))
    return np.asarray(np.abs(drawn) / 4 + 0.5 if positive else drawn).astype(np.float32).astype(dtype_of(dtype))


@st.composite
def shapes(draw, min_rank=0, most=12000):
    rank = draw(st.sampled_from([each for each in (2, 3, 1, 2, 4, 0, 5, 6) if each >= min_rank]))
    shape = [draw(st.sampled_from([*WIDTHS[1:], 0]))] if rank else []
    while len(shape) < rank:
        shape.insert(0, draw(st.sampled_from([n for n in (3, 2, 5, 1, 9, 33, 130, 0) if n * prod(shape) <= most])))
    return tuple(shape)


def tensors(dtypes, shape, positive=False):
    return st.builds(values, st.sampled_from(dtypes), st.just(shape), st.integers(0, 99), st.just(positive))


def _optional(draw, **choices):
    return {name: draw(choice) for name, choice in choices.items() if draw(st.booleans())}


def _block_sizes(rank):
    return st.sampled_from(BLOCKS) | st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=rank)


def _layout(draw, shape):
    """The shape of a scale, and the arguments that say where it applies."""
    rank = len(shape)
    form = draw(st.sampled_from(["block", "axis", "broadcast", "tensor"])) if rank else "tensor"
    axis = draw(st.integers(-rank, rank - 1)) if rank else 0
    if form == "tensor":
        return draw(st.sampled_from([(), (1,)])), {}
    if form == "axis":
        return (shape[axis],), {"axis": axis}
    if form == "broadcast":
        return tuple(draw(st.sampled_from([size, 1])) for size in shape), {}
    block_size = draw(_block_sizes(rank))
    where = {"block_size": block_size} | ({"axis": axis} if isinstance(block_size, int) else {})
    blocks = blocks_of(block_size, rank, where.get("axis"))
    return tuple(-(-size // block) for size, block in zip(shape, blocks, strict=True)), where


@st.composite
def arguments(draw, op, dtype, shape, last=True):
    rank, number, out_dtype = len(shape), st.sampled_from(NUMBERS), st.sampled_from(FLOATS)
    axis = draw(st.sampled_from([-1, *range(rank)]))
    if op == "scale":
        return _optional(draw, scale=number, bias=number, bias_after_scale=st.booleans(), out_dtype=out_dtype)
    if op == "per_channel_scale":
        return {"axis": axis, "scales": draw(tensors(FLOATS, (shape[axis],)))} | _optional(draw, out_dtype=out_dtype)
    if op == "dequantize":
        return {"scale": draw(number)} | _optional(draw, shift=number, out_dtype=out_dtype)
    if op == "l2_normalize":
        return _optional(draw, epsilon=st.just(0.5), out_dtype=out_dtype)
    if op in ("layer_norm", "rms_norm"):
        forms = [(prod(shape[axis:]),), shape[axis:], tuple(draw(st.sampled_from([n, 1])) for n in shape[axis:])]
        parameter = st.sampled_from(forms).flatmap(lambda form: tensors(FLOATS[:3], form, positive=True))
        more = {"bias": parameter, "return_stats": st.just(last)} if op == "layer_norm" else {}
        return {"begin_norm_axis": axis} | _optional(draw, weight=parameter, out_dtype=out_dtype, **more)
    if op == "cast":
        return {"out_dtype": draw(out_dtype)}
    if op == "truncate_dim":
        return {"size": draw(st.integers(1, shape[-1]))} | _optional(draw, out_dtype=out_dtype)
    if op == "stats":
        return draw(st.sampled_from([{"axis": axis}, {"per_tensor": True}]))
    if op in ("binarize", "quantize_range", "dequantize_range"):
        forms = [(), *[shape[-1:]] * 2] if rank else [()]
        bound = st.sampled_from(forms).flatmap(lambda form: tensors(FLOATS, form, positive=True)) | st.just(0.7)
        if op == "binarize":
            return _optional(draw, threshold=bound)
        more = {"dtype": st.just("uint8")} if op == "quantize_range" else {"out_dtype": out_dtype}
        low = draw(bound)
        return {"min": -low if isinstance(low, float) else np.asarray(-low), "max": draw(bound)} | _optional(
            draw, **more
        )
    if op not in ("quantize_linear", "dequantize_linear", "dynamic_quantize"):
        return _optional(draw, out_dtype=out_dtype)
    target = dtype if op == "dequantize_linear" else draw(st.sampled_from(QUANTIZED))
    if op == "dynamic_quantize":
        forms = [{}, {"per_tensor": True}, *([{"block_size": draw(_block_sizes(rank))}] * 2 if rank else [])]
        asymmetric = {"symmetric": False} if target.startswith("int") and draw(st.booleans()) else {}
        return {"dtype": target} | draw(st.sampled_from(forms)) | asymmetric
    form, given = _layout(draw, shape)
    scale_dtypes = FLOATS + (["float8_e8m0fnu", "float8_e4m3fn"] if op == "dequantize_linear" else [])
    given["scale"] = draw(tensors(scale_dtypes, form, positive=True) | number)
    if target.startswith("uint") or (target.startswith("int") and draw(st.booleans())):
        given["zero_point"] = draw(tensors([target], form) | st.just(3))
    return given | ({"dtype": target} if op == "quantize_linear" else _optional(draw, out_dtype=out_dtype))


TAKES = {
    **dict.fromkeys(["scale", "per_channel_scale", "layer_norm", "rms_norm", "l2_normalize"], FLOATS),
    **dict.fromkeys(["quantize_linear", "dynamic_quantize"], FLOATS),
    **dict.fromkeys(["cast", "quantize_range"], FLOATS),
    **dict.fromkeys(["truncate_dim", "stats", "binarize"], (*FLOATS, "int8", "int4", "int32")),
    "dequantize_range": ["int8", "uint8"],
    "dequantize": ["int8", "uint8", "bfloat16"],
    "dequantize_linear": QUANTIZED,
}
FORMATS = {"encode_weight": get_args(TargetFormat), "decode_weight": get_args(ReadFormat)}
STORED = {
    **dict.fromkeys(["fp8", "fp8-block"], ("float8_e4m3fn", 1)),
    **dict.fromkeys(["w8a8", "bnb-int8"], ("int8", 1)),
    **dict.fromkeys(["w4a16", "w4a16-asym", "gptq", "gptq-v2", "awq"], ("int32", 8)),
    "w8a16": ("int32", 4),
    "bnb-nested": ("uint8", 1),
}
"""x's dtype, and how many elements each one holds."""
NEEDS_AXIS = ("per_channel_scale", "layer_norm", "rms_norm", "truncate_dim", "stats", "binarize")
NEEDS_ELEMENTS = ("truncate_dim", "stats")


@st.composite
def weight_calls(draw, op, format=None):
    format = format or draw(st.sampled_from(FORMATS[op]))
    rows, width = draw(st.sampled_from([(8, 64), (1, 16), (3, 48), (130, 80), (16, 1040), (9, 272), (2, 4112)]))
    dtype, given = draw(st.sampled_from(FLOATS[:3])), {"format": format}
    if "nvfp4" in format:
        given["global_scale"] = draw(st.sampled_from([700.5, 0.3, 3]))
    elif "fp4" not in format and "float" not in format and format != "gpt-oss":
        given |= _optional(draw, block_size=st.sampled_from([32, 24, 7, *[[3, 16]] * ("fp8" in format)]))
    if op == "encode_weight":
        width += width % 32 * (format == "mxfp4")
        width -= draw(st.sampled_from([0, 3])) * (format in ("fp8", "fp8-block", "w8a8", "float16"))
        signs = _optional(draw, signed_scales=st.booleans()) if format == "w4a16" else {}
        return draw(tensors([dtype], (rows, width))), given | signs
    is_turned, is_flat = format in ("gptq", "gptq-v2", "awq"), format in ("bnb-4bit", "bnb-nested")
    rows += -rows % 8 * is_turned
    given["width"] = width = width - draw(st.sampled_from([0, 1]))
    shape = (1, rows * width) if is_flat else (rows, width)
    blocks = weight_oracle.blocks_for(format, given.get("block_size"), shape[1])
    counts = tuple(-(-size // block) for size, block in zip(shape, blocks, strict=True))
    stored, per_word = STORED.get(format, ("uint8", 2))
    words = (rows // 8, width) if format == "awq" else (shape[0], -(-shape[1] // per_word))

    def turned(dtypes, shape, positive=False):
        return draw(tensors(dtypes, shape[::-1] if is_turned else shape, positive))

    given["scale"] = turned(["float8_e4m3fn" if "nvfp4" in format else dtype], counts, True)
    if format in ("mxfp4", "gpt-oss"):
        given["scale"] = turned(["uint8"], counts) % 16 + 120
    if is_turned or format == "w4a16-asym":
        given["zero_point"] = turned(["int32"], (-(-rows // 8), counts[1]))
    if is_flat:
        given["table"] = values("float32", 16 if format == "bnb-4bit" else 256)
    elif stored == "int32" and draw(st.booleans()):
        given["group_index"] = values("int32", width) % counts[1]
    return turned([stored], words), given | _optional(draw, out_dtype=st.sampled_from(FLOATS))


@st.composite
def calls(draw, op):
    if op in FORMATS:
        return draw(weight_calls(op))
    fitting = shapes(op in NEEDS_AXIS).filter(lambda shape: prod(shape) or op not in NEEDS_ELEMENTS)
    shape, dtype = draw(fitting), draw(st.sampled_from(TAKES[op]))
    return draw(tensors([dtype], shape)), draw(arguments(op, dtype, shape))
