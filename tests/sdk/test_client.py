import asyncio
import inspect
import multiprocessing
import os
import subprocess
import sys
from functools import partial

import httpx
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import quantwire
from quantwire import ArgumentError, AsyncClient, Client, NotFoundError, ops
from quantwire_kernels.engine.sample_calls import sample_arguments
from quantwire_protocol.ops import OPS
from tests.support import oracle, vectors
from tests.support.backends import DEVICE
from tests.support.server import environment
from tests.support.strategies import values

X = values("float32", (6, 10))


@pytest.mark.parametrize("path", vectors.PATHS, ids=lambda path: path.stem)
def test_vector(qw, path):
    vectors.check_vector(path, qw.run)


def test_vectors_as_base64(server):
    for path in vectors.PATHS:
        vectors.check_vector(path, Client(server.url, encoding="base64").run)


@pytest.mark.parametrize("shape", [(1, 8192, 5, 64), (8192, 1920), (1024, 5120), (8192, 3456)])
def test_large_shapes(qw, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    assert np.array_equal(qw.scale(x, -2.3), x * np.float32(-2.3))


@pytest.mark.parametrize("way", ["binary", "base64", "binary httpx", "base64 httpx", "local"])
def test_every_typed_method_on_both_clients(server, way):
    samples = [(op, arguments) for _, op, arguments in sample_arguments(3, 131, "bfloat16") if op != "chain"]

    def opened(kind, transport):
        if way == "local":
            return kind.local()
        return kind(server.url, encoding=way.split()[0], transport=transport() if "httpx" in way else None)

    async def call_all():
        async with opened(AsyncClient, httpx.AsyncHTTPTransport) as client:
            return await asyncio.gather(*(getattr(client, op)(**arguments) for op, arguments in samples))

    with opened(Client, httpx.HTTPTransport) as client:
        direct = [getattr(client, op)(**arguments) for op, arguments in samples]
    for results in (direct, asyncio.run(call_all())):
        for (op, arguments), result in zip(samples, results, strict=True):
            outputs = dict(
                zip(["y", "scale", "zero_point"], result if isinstance(result, tuple) else [result], strict=False)
            )
            oracle.assert_matches(outputs, op, **arguments)
            assert all(each.flags.writeable for each in outputs.values())


@pytest.mark.parametrize("op", OPS)
def test_each_op_has_a_method_with_its_arguments_and_defaults(op):
    parameters = inspect.signature(getattr(Client, op)).parameters
    assert parameters.keys() - {"self", "x", "out", "unknown"} == OPS[op].model_fields.keys()
    for name, field in OPS[op].model_fields.items():
        assert field.is_required() or parameters[name].default == field.default
    assert getattr(AsyncClient, op) is getattr(Client, op) and getattr(ops, OPS[op].__name__) is OPS[op]


@pytest.mark.parametrize("op", OPS)
def test_each_method_passes_on_each_argument(op, monkeypatch):
    monkeypatch.setattr("quantwire.calls.unpacked", lambda transport, *given: given)
    monkeypatch.setattr(Client, "_drive", lambda _, given: given)
    arguments = {name: object() for name in (*OPS[op].model_fields, "mistyped")}
    out = {"out": "out"} if "y" in OPS[op].outputs else {}
    assert getattr(Client(), op)("x", **out, **arguments) == (op, "x", arguments, out.get("out"))


def test_exports_and_imports_stay_small():
    assert {"Client", "AsyncClient", "QuantwireError", "ops"} <= set(quantwire.__all__)
    code = "import sys, quantwire; print(*(name for name in ('torch', 'pyarrow', 'fastapi') if name in sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment()).strip() == b""


@pytest.mark.parametrize(
    "x",
    [np.asfortranarray(X), X[::-2, ::3], X[:, 0], X.astype(">f4"), np.broadcast_to(X[0], (3, 10)), X[:0], X[0, 0]],
    ids=["fortran", "strided", "column", "big-endian", "read-only", "empty", "scalar"],
)
def test_any_layout(qw, x):
    oracle.assert_same_bits(qw.scale(x, 2), np.asarray(x * np.float32(2), np.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_torch_in_torch_out(qw, dtype):
    x = (torch.from_numpy(X) * 9).to(DEVICE, dtype).requires_grad_(dtype.is_floating_point)
    for view in (x.T, x[:, 0], x[:1, 0], x[0, 0], x[:0]):
        y = qw.scale(view, 2)
        assert (y.dtype, y.device) == (dtype, x.device) and torch.equal(y, view * 2)


@pytest.mark.parametrize(
    ("dtype", "held"), [("float8_e4m3fn", torch.float8_e4m3fn), ("int4", torch.int8), ("uint4", torch.uint8)]
)
def test_torch_and_narrow_dtypes(qw, dtype, held):
    outputs = qw.dynamic_quantize(torch.from_numpy(X), dtype)
    assert outputs[0].dtype == held
    oracle.assert_same_bits(
        qw.dequantize_linear(*outputs).numpy(), qw.dequantize_linear(*qw.dynamic_quantize(X, dtype))
    )


def test_out(qw):
    x, strided, tensor = X.copy(), np.zeros((10, 6), np.float32).T, torch.from_numpy(X.copy())
    assert (
        qw.scale(x, 2, out=x) is x
        and qw.scale(X, 2, out=strided) is strided
        and qw.scale(tensor, 2, out=tensor) is tensor
    )
    assert np.array_equal(x, X * 2) and np.array_equal(strided, x) and np.array_equal(tensor, x)
    assert qw.layer_norm(X, return_stats=True, out=x)[0] is x
    for wrong in (np.zeros((6, 10)), np.zeros((1, 6, 10), np.float32), np.broadcast_to(np.float32(0), (6, 10))):
        with pytest.raises(ArgumentError, match="out is"):
            qw.scale(X, out=wrong)
        assert not wrong.any()


def test_steps_as_objects_or_dicts_and_numpy_scalars(qw):
    x = values("int8", (6, 10))
    steps = [
        ops.Dequantize(scale=np.float32(127)),
        {"op": "layer_norm", "weight": X[0]},
        ops.QuantizeLinear(scale=0.05, zero_point=np.uint8(9)),
    ]
    expected = qw.quantize_linear(qw.layer_norm(qw.dequantize(x, 127), X[0]), 0.05, 9, dtype=np.uint8)
    oracle.assert_same_bits(qw.chain(x, steps), expected)
    assert qw.scale(X, out_dtype=torch.bfloat16).dtype == ml_dtypes.bfloat16


def test_rows_as_a_list_or_a_series(qw):
    for rows in (list(X), tuple(X), pd.Series(list(X), index=range(5, 11)), pd.Series(X.tolist()), pa.array(list(X))):
        oracle.assert_same_bits(qw.scale(rows, 2), X * 2)
        oracle.assert_same_bits(qw.batch("scale", [{"x": rows}], scale=2)[0]["y"], X * 2)
    assert torch.equal(qw.scale(list(torch.from_numpy(X).half()), 2), torch.from_numpy(X).half() * 2)
    with pytest.raises(ArgumentError, match=r"row 1 is float32 \[3\]; expected float32 \[10\]"):
        qw.scale([X[0], X[1, :3]])


def test_a_tensor_of_one_element_will_do_for_a_number(qw):
    for two in (torch.tensor(2.0), np.float16([2]), np.array([[2]]), [2], torch.tensor([2], dtype=torch.bfloat16)):
        oracle.assert_same_bits(qw.scale(X, two, two), X * 2 + 2)
    steps = [ops.Scale(), {"op": "l2_normalize", "epsilon": np.float32([64])}]
    oracle.assert_same_bits(qw.chain(X, steps), X / 64)
    assert qw.scale(np.int64([2**40]), np.int64([2**20 + 1])).tolist() == [2**60 + 2**40]
    results = qw.batch("scale", [{"x": X, "scale": np.float32([number])} for number in (2, 4)])
    assert [each["y"][0, 0] for each in results] == [X[0, 0] * 2, X[0, 0] * 4]
    with pytest.raises(ArgumentError, match="dequantize_linear"):
        qw.dequantize(np.int8([1]), np.float32([2]))


def test_batch(qw):
    items = [{"x": values("float16", (rows, 10), rows), "scales": X[rows]} for rows in range(6)] * 60
    for item, outputs in zip(items, qw.batch("per_channel_scale", items, out_dtype="float32"), strict=True):
        oracle.assert_matches(outputs, "per_channel_scale", **item, out_dtype="float32")


@pytest.mark.parametrize(("items", "size"), [(1, 3), (1, 200_000), (40, 3)])
def test_scales_are_checked_however_many_there_are(qw, items, size):
    good, bad = np.ones(size, np.float32), np.arange(size, dtype=np.float32)[::-1]
    batch = [{"x": good, "scale": good}] * (items - 1) + [{"x": good, "scale": bad}]
    with pytest.raises(ArgumentError, match=f"batch item {items - 1}: scale holds 0.0"):
        qw.batch("quantize_linear", batch)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda qw: qw.scale(X.astype(np.complex64)), ArgumentError),
        (lambda qw: qw.scale(torch.ones(2, dtype=torch.bool)), ArgumentError),
        (lambda qw: qw.scale(X, object()), ArgumentError),
        (lambda qw: qw.scale(X, out=torch.zeros(10).expand(6, 10)), ArgumentError),
        (lambda qw: qw.scale(None), ArgumentError),
        (lambda qw: qw.dequantize(X, zero_point=1), ArgumentError),
        (lambda qw: qw.batch("scale", [X]), ArgumentError),
        (lambda qw: qw.table("scale", 5), ArgumentError),
        (lambda qw: qw.run("../metrics HTTP/1.1\r\n", X), NotFoundError),
        (lambda qw: ops.LayerNorm(wieght=X), ArgumentError),
        (lambda qw: Client(encoding="hex"), ArgumentError),
        (lambda qw: Client("ftp://host"), ArgumentError),
        (lambda qw: Client(api_key="a\r\nb"), ArgumentError),
    ],
)
def test_whatever_is_refused_is_a_quantwire_error(qw, call, error):
    with pytest.raises(error):
        call(qw)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_parent_and_child_keep_apart_after_a_fork(qw):
    qw.scale(X)
    child = os.fork()
    right = False
    try:
        right = all(qw.scale(np.zeros(1), bias=child + turn)[0] == child + turn for turn in range(200))
    finally:
        if not child:
            os._exit(0 if right else 1)
    assert right and os.waitpid(child, 0)[1] == 0


def test_a_client_pickles_as_its_settings(qw):
    qw.scale(X)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (outputs,) = pool.map(partial(qw.run, "embed_int8"), [np.ones((1, 384), np.float32)])
        assert outputs["y"].shape == (1, 384)
        with pytest.raises(NotFoundError):
            pool.apply(qw.run, ("nothing", X))
