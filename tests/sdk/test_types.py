"""What mypy and help() make of the SDK."""

import inspect
import pydoc
import subprocess
import sys

import pytest

from quantwire import Client, ops
from quantwire_protocol.ops import OPS
from scripts import generate
from tests.support.server import ROOT

# With --strict, an ignore that hides no error is itself one.
PROGRAM = """
from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray

from quantwire import AsyncClient, Client, convert, ops

Array = NDArray[Any]
qw, x, t = Client(), np.ones(3, np.float32), torch.ones(3)
assert_type(qw.scale(x, 2), Array)
assert_type(qw.scale([1, 2], np.float32(2), out_dtype=np.float16), Array)
assert_type(qw.quantize_linear(t, t, dtype=torch.int8), torch.Tensor)
assert_type(qw.layer_norm(x), Array)
assert_type(qw.layer_norm(t, return_stats=True), tuple[torch.Tensor, torch.Tensor, torch.Tensor])
assert_type(qw.dynamic_quantize(x), tuple[Array, Array])
assert_type(qw.dynamic_quantize(x, "uint4"), tuple[Array, Array, Array])
assert_type(qw.dynamic_quantize(x, symmetric=False), tuple[Array, Array, Array])
assert_type(qw.stats(x), tuple[Array, Array, Array, Array])
assert_type(qw.encode_weight(x, "w4a16-asym"), tuple[Array, Array, Array, Array, Array])
assert_type(convert("a", "b", "fp8")["error"], float)
y, scale = qw.chain(x, [ops.LayerNorm(weight=x), {"op": "dynamic_quantize"}])
qw.quantize_linear("nonsense")  # type: ignore[call-overload]
qw.quantize_linear("nonsense", 1)  # type: ignore[call-overload]
qw.scale(x, scales=2)  # type: ignore[call-overload]
qw.cast(x, "int8")  # type: ignore[call-overload]


async def later(client: AsyncClient) -> None:
    assert_type(await client.scale(t), torch.Tensor)
    assert_type(await client.dynamic_quantize(x), tuple[Array, Array])
    assert_type(await client.run("scale", x), dict[str, Any])
"""


@pytest.mark.slow
def test_mypy_knows_the_results_and_rejects_nonsense():
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--config-file", "", "--strict", "-c", PROGRAM],
        cwd=ROOT,
        env={"MYPYPATH": "clients:protocol:kernels"},
        capture_output=True,
        text=True,
    )
    assert [
        line for line in checked.stdout.splitlines() if line.startswith("<string>")
    ] == [] and "source file" in checked.stdout


def test_the_generated_files_are_current():
    assert [path.name for path, text in generate.files().items() if path.read_text() != text] == [], "run make generate"


def test_ops_exports_the_ops_alone():
    assert {name for name in dir(ops) if name[0] != "_"} == set(ops.__all__) == {op.__name__ for op in OPS.values()}


@pytest.mark.parametrize("op", OPS)
def test_help_and_the_api_description_explain_each_argument_alike(server, op):
    method = getattr(Client(), op)
    shown = " ".join(pydoc.render_doc(method, renderer=pydoc.plaintext).split())
    described = server.http.get("/openapi.json").json()["components"]["schemas"][OPS[op].__name__]["properties"]
    for name in inspect.signature(method).parameters.keys() - {"out"}:
        assert "None" not in (text := described[name]["description"]) and f"{name}: {text}" in shown


def test_arguments_by_position():
    with pytest.raises(TypeError, match="x, scale, bias by position"):
        Client().scale([1], 1, 2, False)
    with pytest.raises(TypeError, match="multiple values"):
        Client().scale([1], 1, scale=2)
