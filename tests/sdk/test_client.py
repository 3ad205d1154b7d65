import asyncio
import inspect
import os
import subprocess
import sys

import httpx
import ml_dtypes
import numpy as np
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
@pytest.mark.parametrize("encoding", ["binary", "base64"])
def test_vector(server, path, encoding):
    with Client(server.url, encoding=encoding) as client:
        vectors.check_vector(path, client.run)


@pytest.mark.parametrize("shape", [(1, 8192, 5, 64), (8192, 1920), (1024, 5120), (8192, 3456)])
def test_large_shapes(qw, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    assert np.array_equal(qw.scale(x, -2.3), x * np.float32(-2.3))


@pytest.mark.parametrize("encoding", ["binary", "base64"])
@pytest.mark.parametrize("through_httpx", [False, True])
def test_every_typed_method_on_both_clients(server, encoding, through_httpx):
    samples = [(op, arguments) for _, op, arguments in sample_arguments(3, 131, "bfloat16") if op != "chain"]

    async def call_all():
        transport = httpx.AsyncHTTPTransport() if through_httpx else None
        async with AsyncClient(server.url, encoding=encoding, transport=transport) as client:
            return await asyncio.gather(*(getattr(client, op)(**arguments) for op, arguments in samples))

    with Client(server.url, encoding=encoding, transport=httpx.HTTPTransport() if through_httpx else None) as client:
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
