"""ONNX's own node cases, through the server."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

from tests.support.oracle import wide

for module in ("quantizelinear", "dequantizelinear", "dynamicquantizelinear", "layernormalization", "rmsnormalization"):
    importlib.import_module(f"onnx.backend.test.case.node.{module}")
CASES = [case for case in node._NodeTestCases if "expanded" not in case.name and not case.name.endswith("int2")]


def arrays(values):
    return [
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else np.asarray(each) for each in values
    ]


def call(qw, op_type, attributes, x, *more):
    if op_type == "DynamicQuantizeLinear":
        return qw.dynamic_quantize(x, "uint8", per_tensor=True)
    if op_type.endswith("Normalization"):
        given = {"begin_norm_axis": attributes.get("axis", -1), "epsilon": attributes.get("epsilon", 1e-5)}
        if op_type == "RMSNormalization":
            return [qw.rms_norm(x, *more, **given)]
        y, mean, variance = qw.layer_norm(x, *more, return_stats=True, **given)
        kept = x.shape[: mean.ndim] + (1,) * (x.ndim - mean.ndim)
        return y, mean.reshape(kept), 1 / np.sqrt(variance.reshape(kept) + np.float32(given["epsilon"]))
    given = {
        "axis": attributes.get("axis", 1) if more[0].size > 1 else None,
        "block_size": attributes.get("block_size"),
    }
    if op_type == "DequantizeLinear":
        return [qw.dequantize_linear(x, *more, **given)]
    dtype = attributes.get("output_dtype")
    return [qw.quantize_linear(x, *more, dtype=dtype and onnx.helper.tensor_dtype_to_np_dtype(dtype), **given)]


@pytest.mark.skipif(not onnx.__version__.startswith("1.24"), reason="the count is that of onnx 1.24")
def test_all_cases_are_there():
    assert len(CASES) == 65


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(qw, case):
    (definition,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in definition.attribute}
    for found, expected in zip(call(qw, definition.op_type, attributes, *arrays(inputs)), arrays(outputs), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if definition.op_type.endswith("Normalization"):
            np.testing.assert_allclose(found, expected, rtol=case.rtol, atol=2e-6)
        else:
            np.testing.assert_array_equal(wide(found), wide(expected))
