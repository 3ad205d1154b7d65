"""Calls of every op on made-up data: for warm-up, `--check` and the benchmarks."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np

from quantwire_protocol.call import Call, freeze, separate
from quantwire_protocol.codecs.json_text import tensor_reader
from quantwire_protocol.dtypes import INTEGERS, LIMITS, NUMPY
from quantwire_protocol.ops import Op
from quantwire_protocol.tensor import Shape, Tensor


def random_array(dtype: str, shape: Shape, seed: int = 0) -> np.ndarray:
    generator = np.random.default_rng(seed)
    if dtype in INTEGERS:
        least, most = max(int(LIMITS[dtype][0]), -128), min(int(LIMITS[dtype][1]), 255)
        return np.asarray(generator.integers(least, most + 1, shape, np.int16)).astype(NUMPY[dtype])
    values = generator.standard_normal(shape, np.float32)
    return np.asarray(np.abs(values) + 0.1 if dtype == "float8_e8m0fnu" else values).astype(NUMPY[dtype])


def make_call(op: str, **arguments: Any) -> Call:
    if "steps" in arguments:
        arguments["steps"] = [dict(step) for step in arguments["steps"]]
    tensors = separate(op, arguments, Tensor.from_numpy)
    return Call(op, freeze(arguments), tensors)


def example_call(op: type[Op]) -> Call:
    arguments = deepcopy(op.example)
    tensors = separate(op.op, arguments, tensor_reader({}))
    return Call(op.op, freeze(arguments), tensors)


def sample_arguments(
    rows: int, width: int, dtype: str, array: Callable[[str, Shape, int], Any] = random_array
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """(label, op, arguments) for each op and each main form of it. `dtype` is that of the real numbers."""
    x, codes = array(dtype, (rows, width), 0), array("int8", (rows, width), 0)
    weight, bias = array(dtype, (width,), 1), array(dtype, (width,), 2)

    def blocked(stored: str, scale: str, block: Shape) -> dict[str, Any]:
        scales = array(scale, (-(-rows // block[0]), -(-width // block[1])), 3)
        return {"x": array(stored, (rows, width), 0), "scale": scales, "block_size": list(block), "out_dtype": dtype}

    yield "scale", "scale", {"x": x, "scale": 1.5, "bias": 0.25}
    yield "per_channel_scale", "per_channel_scale", {"x": x, "scales": weight}
    yield "dequantize", "dequantize", {"x": codes, "scale": 127, "out_dtype": dtype}
    yield "layer_norm", "layer_norm", {"x": x, "weight": weight, "bias": bias}
    yield "rms_norm", "rms_norm", {"x": x, "weight": weight}
    yield "l2_normalize", "l2_normalize", {"x": x}
    yield "quantize_linear int8", "quantize_linear", {"x": x, "scale": 0.03}
    yield "quantize_linear e4m3", "quantize_linear", {"x": x, "scale": 0.01, "dtype": "float8_e4m3fn"}
    per_row = array("float32", (rows, 1), 4)
    yield ("dequantize_linear int8 rows", "dequantize_linear", {"x": codes, "scale": per_row, "out_dtype": dtype})
    yield ("dequantize_linear e4m3 128x128", "dequantize_linear", blocked("float8_e4m3fn", "float32", (128, 128)))
    yield "dequantize_linear mxfp4", "dequantize_linear", blocked("float4_e2m1fn", "float8_e8m0fnu", (1, 32))
    yield "dequantize_linear int4 128", "dequantize_linear", blocked("int4", dtype, (1, 128))
    yield "dynamic_quantize int8 rows", "dynamic_quantize", {"x": x}
    yield "dynamic_quantize int4 32", "dynamic_quantize", {"x": x, "dtype": "int4", "block_size": 32}
    yield (
        "dynamic_quantize e4m3 128x128",
        "dynamic_quantize",
        {"x": x, "dtype": "float8_e4m3fn", "block_size": [128, 128]},
    )
    yield "dynamic_quantize uint8 tensor", "dynamic_quantize", {"x": x, "dtype": "uint8", "per_tensor": True}
    steps = [
        {"op": "dequantize", "scale": 127},
        {"op": "per_channel_scale", "scales": weight},
        {"op": "layer_norm", "weight": weight, "bias": bias},
        {"op": "dynamic_quantize"},
    ]
    yield "fused chain", "chain", {"x": codes, "steps": steps}


def embedding_arguments(rows: int, width: int, dtype: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """As `sample_arguments`, for the ops that shrink embeddings."""
    x, kept = random_array(dtype, (rows, width)), max(width // 32 * 16, 1)

    def ranges(size: int) -> dict[str, np.ndarray]:
        return {"min": -np.abs(random_array("float32", (size,), 1)), "max": np.abs(random_array("float32", (size,), 2))}

    yield "cast", "cast", {"x": x, "out_dtype": "bfloat16" if dtype == "float32" else "float32"}
    yield "stats", "stats", {"x": x}
    yield "quantize_range", "quantize_range", {"x": x, **ranges(width)}
    yield (
        "dequantize_range",
        "dequantize_range",
        {"x": random_array("int8", x.shape), **ranges(width), "out_dtype": dtype},
    )
    yield "binarize", "binarize", {"x": x}
    yield "truncate_dim", "truncate_dim", {"x": x, "size": kept}


def weight_calls(rows: int, width: int, dtype: str) -> dict[str, Call]:
    """One that gathers and one that searches, which no op's example does."""
    x = random_array(dtype, (rows, width))
    forms: dict[str, dict[str, Any]] = {"w4a16-asym": {}, "nvfp4": {"global_scale": 500}}
    return {
        f"encode_weight {name}": make_call("encode_weight", x=x, format=name, **more) for name, more in forms.items()
    }


def sample_calls(rows: int, width: int, dtype: str) -> dict[str, Call]:
    samples = [*sample_arguments(rows, width, dtype), *embedding_arguments(rows, width, dtype)]
    return {label: make_call(op, **arguments) for label, op, arguments in samples}
