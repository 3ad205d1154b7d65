"""The Open Inference Protocol, through NVIDIA's client."""

import asyncio
import json

import ml_dtypes
import numpy as np
import pytest

from tests.support.bodies import inference_body
from tests.support.oracle import assert_same_bits
from tests.support.strategies import values

triton = pytest.importorskip("tritonclient.http")
triton_aio = pytest.importorskip("tritonclient.http.aio")
utils = pytest.importorskip("tritonclient.utils")

X = values("float32", (3, 8))


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def inputs(binary=True, **arrays):
    made = [triton.InferInput(name, each.shape, utils.np_to_triton_dtype(each.dtype)) for name, each in arrays.items()]
    return [each.set_data_from_numpy(array, binary) for each, array in zip(made, arrays.values(), strict=True)]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("layer_norm") and client.is_model_ready("embed_int8", "1")
    assert not client.is_model_ready("nothing") and not client.is_model_ready("scale", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert {"scale", "chain", "embed_int8"} < {model["name"] for model in client.get_model_repository_index()}
    metadata = client.get_model_metadata("embed_int8")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 384]}]
    assert metadata["outputs"][0] == {"name": "y", "datatype": "INT8", "shape": [-1, 384]}
    assert client.get_model_config("embed_int8")["output"][1] == {
        "name": "scale",
        "data_type": "TYPE_FP32",
        "dims": [-1, 1],
    }


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_infer(client, qw, binary, dtype, coding):
    x = X.astype(dtype)
    result = client.infer(
        "layer_norm",
        inputs(binary, x=x, weight=X[0]),
        outputs=[triton.InferRequestedOutput(name, binary) for name in ("variance", "y")],
        parameters={"return_stats": True, "epsilon": "1e-3"},
        request_id="mine",
        priority=1,
        timeout=10**7,
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    y, _, variance = qw.layer_norm(x, X[0], return_stats=True, epsilon=1e-3)
    assert_same_bits(result.as_numpy("y"), y)
    assert_same_bits(result.as_numpy("variance"), variance)
    assert result.get_response()["id"] == "mine" and result.as_numpy("mean") is None


def test_bfloat16(client):
    x = X.astype(ml_dtypes.bfloat16)
    result = client.infer("scale", inputs(x=x), parameters={"scale": 2})
    assert result.get_output("y")["datatype"] == "BF16"
    np.testing.assert_array_equal(result.as_numpy("y").astype(np.float32), x.astype(np.float32) * 2)


def test_asyncio_client_with_a_chain(server, qw):
    steps = [{"op": "per_channel_scale", "scales": "smooth"}, {"op": "dynamic_quantize", "block_size": [1, 4]}]

    async def infer():
        async with triton_aio.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            return await client.infer("chain", inputs(x=X, smooth=X[1]), parameters={"steps": json.dumps(steps)})

    y, scale = qw.dynamic_quantize(X * X[1], block_size=4)
    result = asyncio.run(infer())
    assert_same_bits(result.as_numpy("y"), y)
    assert_same_bits(result.as_numpy("scale"), scale)


@pytest.mark.parametrize("dtype", ["uint4", "float8_e4m3fn"])
def test_narrow_dtypes_travel_as_uint8(client, qw, dtype):
    result = client.infer("dynamic_quantize", inputs(x=X), parameters={"dtype": dtype})
    outputs = {each["name"]: result.as_numpy(each["name"]) for each in result.get_response()["outputs"]}
    assert (outputs["y"].dtype, outputs["y"].shape) == (np.uint8, (3, 4 if dtype == "uint4" else 8))
    back = client.infer("dequantize_linear", inputs(x=outputs.pop("y"), **outputs), parameters={"x_dtype": dtype})
    assert_same_bits(back.as_numpy("y"), qw.dequantize_linear(*qw.dynamic_quantize(X, dtype)))


def test_errors_are_400s_that_name_the_cause(client, server):
    with pytest.raises(utils.InferenceServerException, match=r"\[400\] unknown argument 'nope'"):
        client.infer("scale", inputs(x=X), parameters={"nope": 1})
    with pytest.raises(utils.InferenceServerException, match=r"\[400\] there is no output 'mean'"):
        client.infer("scale", inputs(x=X), outputs=[triton.InferRequestedOutput("mean")])
    with pytest.raises(utils.InferenceServerException, match=r"\[404\] unknown op"):
        client.infer("nothing", inputs(x=X))
    body, headers = inference_body(X)
    for content, sent in ((body[:-1], headers), (body + b"0", headers), (body, dict.fromkeys(headers, "9999"))):
        assert server.http.post("/v2/models/scale/infer", content=content, headers=sent).status_code == 400


def test_json_outputs_are_flat_and_have_no_parameters(server):
    request = {
        "inputs": [{"name": "x", "datatype": "INT32", "shape": [2, 1], "data": [[1], [2]]}],
        "parameters": {"bias": 1},
    }
    reply = server.http.post("/v2/models/scale/versions/1/infer", json=request)
    assert reply.json()["outputs"] == [{"name": "y", "datatype": "INT32", "shape": [2, 1], "data": [2, 3]}]
    assert "content-encoding" not in reply.headers
