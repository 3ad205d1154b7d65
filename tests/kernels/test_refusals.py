"""Whatever would be a silently wrong answer is refused, with the way out in the message."""

import ml_dtypes
import numpy as np
import pytest

from quantwire import ArgumentError

F = np.ones((2, 4), np.float32)
I8, U8, U16, I32 = (F.astype(dtype) for dtype in ("int8", "uint8", "uint16", "int32"))
V = np.ones(4, np.float32)

REFUSALS = [
    ("scale", F, {"scael": 2}, "unknown argument 'scael'; scale takes x, .*scale"),
    ("scale", F, {"scale": "2"}, "scale is '2'; expected a finite number"),
    ("scale", F, {"scale": True}, "expected a finite number"),
    ("scale", F, {"scale": V}, "scale is a tensor; expected a number"),
    ("scale", F, {"scale": 1e39}, "finite in float32"),
    ("scale", F, {"out_dtype": "int8"}, "out_dtype is 'int8'.*float32"),
    ("scale", I32, {"scale": 0.5}, "out_dtype.*truncate=true"),
    ("scale", F, {"x_dtype": "bfloat16"}, "cannot relabel float32 as bfloat16"),
    ("scale", U16, {}, 'x_dtype="bfloat16"'),
    ("per_channel_scale", U16, {"scales": V}, "x_dtype"),
    ("dequantize", U16, {}, "x_dtype"),
    ("layer_norm", U16, {}, "x_dtype"),
    ("per_channel_scale", F, {}, "scales is missing"),
    ("per_channel_scale", F, {"scales": V, "axis": 0}, r"shape \[4\]; expected \[2\]"),
    ("per_channel_scale", F, {"scales": V, "axis": 2}, "axis is 2.*expected -2 to 1"),
    ("per_channel_scale", F, {"scales": I8[0]}, "scales is int8; expected one of float64"),
    ("dequantize", I8, {}, "scale is missing"),
    ("dequantize", I8, {"scale": 2, "zero_point": 1}, "use dequantize_linear"),
    ("dequantize", I8, {"scale": V}, "use dequantize_linear"),
    ("dequantize", I8, {"scale": 0}, "finite and not zero"),
    ("dequantize", I8, {"scale": 1e-60}, "finite and not zero in float32"),
    ("dequantize", I8, {"scale": float("inf")}, "expected a finite number"),
    ("dequantize", F, {"scale": 2}, "expected int8, uint8 or bfloat16"),
    ("layer_norm", I8, {}, "x is int8; expected.*out_dtype"),
    ("layer_norm", F, {"weight": V[:3]}, r"weight has shape \[3\]; expected \[4\]"),
    ("layer_norm", F, {"weight": F}, r"weight has shape \[2, 4\]"),
    ("layer_norm", F, {"epsilon": -1}, "zero or more"),
    ("layer_norm", F[0, 0, ...], {}, "at least one axis"),
    ("quantize_linear", F, {}, "scale is missing"),
    ("quantize_linear", F, {"scale": 0}, "finite and not zero"),
    ("quantize_linear", F, {"scale": V * [1, 0, 1, 1], "axis": 1}, "scale holds 0.0"),
    ("quantize_linear", F, {"scale": V * np.nan, "axis": 1}, "scale holds nan"),
    ("quantize_linear", F, {"scale": V}, "give the axis"),
    ("quantize_linear", F, {"scale": F[:, :2]}, "or block_size"),
    ("quantize_linear", F, {"scale": F[:, :3], "block_size": 2}, r"expected \[2, 2\]"),
    ("quantize_linear", F, {"scale": F, "block_size": [1, 1], "axis": 0}, "conflicts"),
    ("quantize_linear", F, {"scale": 1, "zero_point": 128}, "from -128 to 127 for int8"),
    ("quantize_linear", F, {"scale": 1, "zero_point": 0.5}, "expected an integer"),
    ("quantize_linear", F, {"scale": 1, "zero_point": U8[0, :1], "dtype": "int8"}, "conflicts with int8"),
    ("quantize_linear", F, {"scale": 1, "zero_point": 1, "dtype": "float8_e5m2"}, "expected 0"),
    ("quantize_linear", F, {"scale": 1, "out_dtype": "float16"}, "unknown argument 'out_dtype'"),
    ("quantize_linear", F * np.nan, {"scale": 1}, "NaN.*8-bit float"),
    ("quantize_linear", F * np.nan, {"scale": 1, "dtype": "float4_e2m1fn"}, "NaN"),
    ("dequantize_linear", I8, {"scale": U8}, "scale_dtype"),
    ("dequantize_linear", U8, {"scale": 1}, "give x_dtype.*otherwise zero_point"),
    ("dequantize_linear", F, {"scale": 1}, "x is float32; expected one of"),
    ("dequantize_linear", F.astype(ml_dtypes.float8_e8m0fnu), {"scale": 1}, "for scales only"),
    ("dynamic_quantize", F, {"dtype": "uint8", "symmetric": True}, "signed dtype or symmetric=false"),
    ("dynamic_quantize", F, {"dtype": "float8_e4m3fn", "symmetric": False}, "integer dtype"),
    ("dynamic_quantize", F, {"per_tensor": True, "block_size": 2}, "conflicts"),
    ("dynamic_quantize", F, {"block_size": 0}, "positive integer"),
    ("dynamic_quantize", F, {"block_size": [2, 2, 2]}, "more axes than x"),
    ("chain", F, {"steps": []}, "expected 1 to 32"),
    ("chain", F, {"steps": [{"op": "scale"}] * 33}, "expected 1 to 32"),
    ("chain", F, {"steps": [{"op": "chain"}]}, 'step 0.*"op" is one of scale'),
    ("chain", F, {"steps": [{"op": "scale"}, {"op": "scale", "nope": 1}]}, r"step 1 \(scale\): unknown argument"),
    ("chain", F, {"steps": [{"op": "dynamic_quantize"}, {"op": "dequantize", "scale": 1}]}, "only the last step"),
    ("chain", F, {"steps": [{"op": "dynamic_quantize"}], "out_dtype": "float16"}, "conflicts"),
]


@pytest.mark.parametrize(("op", "x", "arguments", "message"), REFUSALS)
def test_refusal(qw, op, x, arguments, message):
    with pytest.raises(ArgumentError, match=message) as refusal:
        qw.run(op, x, **arguments)
    assert refusal.value.status == 422
    assert qw.scale(V, 2).tolist() == [2] * 4


@pytest.mark.parametrize("shape", [(5,), (3, 131), (2, 20_001)])
def test_one_nan_anywhere_is_found_and_padding_is_not(local, shape):
    x = np.ones(shape, np.float32)
    steps = [{"op": "l2_normalize", "epsilon": 0}, {"op": "quantize_linear", "scale": 1e-6}]
    assert (local("chain", x, steps=steps) == 127).all()
    x.flat[-1] = np.nan
    with pytest.raises(ArgumentError, match="NaN"):
        local("quantize_linear", x, scale=1)
