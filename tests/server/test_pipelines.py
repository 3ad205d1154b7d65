import subprocess

import numpy as np
import pytest

from quantwire import ArgumentError
from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_protocol.errors import StartError
from tests.support.oracle import assert_same_bits
from tests.support.server import BIAS, PIPELINES, SERVER, WEIGHT, environment, free_port, write_pipelines
from tests.support.strategies import values

X = values("float32", (4, 384))


def test_a_pipeline_is_its_chain(qw):
    y, scale = qw.chain(X, [{"op": "layer_norm", "weight": WEIGHT, "bias": BIAS}, {"op": "dynamic_quantize"}])
    outputs = qw.run("embed_int8", X)
    assert_same_bits(outputs["y"], y)
    assert_same_bits(outputs["scale"], scale)
    assert_same_bits(qw.batch("embed_int8", [{"x": X[:1]}, {"x": X[1:]}])[1]["y"], y[1:])


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (X[:, :7], {}, r"x is float32 \[4, 7\]; the pipeline embed_int8 takes float32 \[-1, 384\]"),
        (X.astype(np.float16), {}, "x is float16"),
        (X, {"epsilon": 1}, "takes x alone"),
    ],
)
def test_a_pipeline_takes_only_its_input(qw, x, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        qw.run("embed_int8", x, **arguments)


@pytest.mark.parametrize(
    "saved", [b"\xef\xbb\xbf" + PIPELINES.replace("\n", "\r\n").encode(), PIPELINES.encode("utf-16")]
)
def test_yaml_as_people_save_it(tmp_path, saved):
    assert load_pipelines(write_pipelines(tmp_path, saved))["embed_int8"].arguments["steps"][0]["epsilon"] == 1e-5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model.safetensors", "gone.safetensors", "'embed_int8'.*No such file.*gone.safetensors"),
        ("model.safetensors", "pipelines.yaml", "'embed_int8'.*not a safetensors file"),
        ("ln.bias", "ln.bais", r"'embed_int8': step 0 \(layer_norm\): bias: there is no tensor 'ln.bais'.*'ln.bias'"),
        ("  tensors: model.safetensors\n", "", "no tensors file"),
        ("384", "512", r"'embed_int8': step 0 \(layer_norm\): weight has shape \[384\]; expected \[512\]"),
        ("dtype: int8", "dtpye: int8", r"'embed_int8': step 1 \(dynamic_quantize\): unknown argument 'dtpye'"),
        ("1e-5", "2020-13-01", "epsilon is '2020-13-01'; expected a finite number"),
        ("steps", "stpes", "expected input, steps"),
        ("embed_int8", "scale", "not an op's"),
        ("embed_int8:", "embed_int8: 1\nembed_int8:", "duplicate key"),
        ("embed_int8:", "embed_int8: [", "cannot read"),
    ],
)
def test_a_wrong_file_names_the_pipeline_the_step_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(StartError, match=message):
        load_pipelines(write_pipelines(tmp_path, PIPELINES.replace(old, new)))


def test_a_stored_scale_of_zero_stops_the_start(tmp_path):
    text = "zero:\n  input: {dtype: float32, shape: [2]}\n  steps: [{op: quantize_linear, scale: [1, 0]}]"
    flags = ["--port", str(free_port()), "--device", "cpu", "--pipelines", write_pipelines(tmp_path, text)]
    finished = subprocess.run([*SERVER, *flags], env=environment(), capture_output=True, text=True, timeout=120)
    assert finished.returncode == 1
    assert "pipeline 'zero': step 0 (quantize_linear): scale holds 0.0" in finished.stderr


@pytest.mark.parametrize(("typed", "meant"), [("-.5", -0.5), ("010", 10), ("1E3", 1000), ("+2.", 2)])
def test_numbers_as_people_type_them(tmp_path, typed, meant):
    text = f"mine:\n  input: {{dtype: float32, shape: [1]}}\n  steps: [{{op: scale, scale: {typed}}}]"
    assert load_pipelines(write_pipelines(tmp_path, text))["mine"].arguments["steps"][0]["scale"] == meant
