"""The sample calls that ONNX has operators for, in ONNX Runtime."""

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

from quantwire_protocol.dtypes import FLOATS


def _nodes(label, given):
    """(operator, its constant inputs, its attributes) for each node in turn."""
    number = given["x"].dtype.type if str(given["x"].dtype) in FLOATS else np.float32
    match label:
        case "scale":
            return [("Mul", [number(given["scale"])], {}), ("Add", [number(given["bias"])], {})]
        case "per_channel_scale":
            return [("Mul", [given["scales"]], {})]
        case "dequantize":
            return [("DequantizeLinear", [np.dtype(given["out_dtype"]).type(1 / given["scale"])], {})]
        case "layer_norm":
            return [("LayerNormalization", [given["weight"], given["bias"]], {})]
        case "rms_norm":
            return [("RMSNormalization", [given["weight"]], {})]
        case "l2_normalize":
            return [("LpNormalization", [], {})]
        case "quantize_linear int8":
            return [("QuantizeLinear", [number(given["scale"]), np.int8(0)], {})]
        case "dequantize_linear int8 rows":
            return [("DequantizeLinear", [given["scale"].ravel().astype(given["out_dtype"])], {"axis": 0})]
        case "dynamic_quantize uint8 tensor":
            return [("DynamicQuantizeLinear", [], {})]
    return []


def onnx_runner(label, given):
    """None where ONNX Runtime has no such kernel."""
    x, nodes, constants = given["x"], [], []
    if "bfloat16" in (str(x.dtype), given.get("out_dtype")):
        return None
    for index, (operator, inputs, attributes) in enumerate(_nodes(label, given)):
        names = [f"c{index}_{position}" for position in range(len(inputs))]
        constants += map(numpy_helper.from_array, map(np.asarray, inputs), names)
        outputs = [f"v{index + 1}", *(["scale", "zero_point"] if operator.startswith("Dynamic") else [])]
        nodes.append(helper.make_node(operator, [f"v{index}", *names], outputs, **attributes))
    if not nodes:
        return None
    source = helper.make_tensor_value_info("v0", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph(
        nodes, label, [source], [helper.make_empty_tensor_value_info(f"v{len(nodes)}")], constants
    )
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:  # Its errors share no base class.
        return None
    return lambda: session.run(None, {"v0": x})[0]
