"""Every back end against the conformance vectors and the NumPy oracle."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantwire import ArgumentError
from quantwire_protocol.dtypes import DTYPES
from quantwire_protocol.ops import OPS
from tests.support import oracle, strategies, vectors
from tests.support.backends import ON_GPU, Local
from tests.support.strategies import values


def examples(local):
    return settings(max_examples=(25 if ON_GPU else 12) if local.name == "triton" else 120)


def test_all_vectors_are_there():
    assert len(vectors.PATHS) == 77


@pytest.mark.parametrize("path", vectors.PATHS, ids=lambda path: path.stem)
def test_vector(local, path):
    vectors.check_vector(path, local.run)


@pytest.mark.parametrize("op", [name for name in OPS if name != "chain"])  # Chains are tested below.
def test_random_calls(local, op):
    @examples(local)
    @given(strategies.calls(op))
    def check(call):
        x, arguments = call
        oracle.assert_matches(local.run(op, x, **arguments), op, x, **arguments)

    check()


WIDE = 262_147  # A prime, so that no tile divides it.


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("scale", {"scale": -2.3, "bias": 1}),
        ("per_channel_scale", {"scales": values("float16", WIDE)}),
        ("layer_norm", {"weight": values("float32", WIDE, 1, True), "return_stats": True}),
        ("rms_norm", {}),
        ("l2_normalize", {}),
        ("dynamic_quantize", {"dtype": "uint4"}),
        ("dynamic_quantize", {"block_size": 100_000}),
        ("dynamic_quantize", {"per_tensor": True, "dtype": "uint8"}),
    ],
)
def test_wide_rows(local, op, arguments):
    x = values("float32", (1 if local.is_slow else 5, WIDE)) + 3
    oracle.assert_matches(local.run(op, x, **arguments), op, x, **arguments)


@pytest.mark.parametrize("shape", [(70_001, 9), (1201, 1001), (37, 16_400), (600_001, 1)])
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("layer_norm", {"return_stats": True}),
        ("quantize_linear", {"scale": 0.3, "dtype": "int4"}),
        ("dynamic_quantize", {"block_size": 6, "dtype": "uint4"}),
        ("dynamic_quantize", {"block_size": [128, 128], "dtype": "float8_e4m3fn"}),
    ],
)
def test_inputs_that_threads_share(local, op, arguments, shape):
    shape = (shape[0] // 100 + 1, shape[1]) if local.is_slow else shape
    x = values("float16", shape)
    oracle.assert_matches(local.run(op, x, **arguments), op, x, **arguments)


def test_a_chain_gives_the_bits_of_its_steps(local):
    @settings(examples(local), max_examples=examples(local).max_examples * 2)
    @given(st.data())
    def check(data):
        shape = data.draw(strategies.shapes(min_rank=1, most=4200))
        x = data.draw(strategies.tensors(["float32", "int8", "bfloat16", "int4", "float64"], shape))
        steps, outputs = [], {"y": x}
        for left in reversed(range(data.draw(st.integers(2, 5)))):
            dtype = str(outputs["y"].dtype)
            shape, ops = outputs["y"].shape, [op for op, takes in strategies.TAKES.items() if dtype in takes]
            ops = [op for op in ops if not (left and len(OPS[op].outputs) > 1 and "norm" not in op)]
            ops = [op for op in ops if outputs["y"].size or op not in strategies.NEEDS_ELEMENTS]
            # On a GPU a norm's sum may run in another order inside a chain; test_fusion bounds that.
            op = data.draw(st.sampled_from([op for op in ops if not (local.name == "triton" and "norm" in op)]))
            arguments = data.draw(strategies.arguments(op, dtype, shape, last=not left))
            outputs = local.run(op, outputs["y"], **arguments)
            steps.append({"op": op, **arguments})
            if not left or not np.isfinite(oracle.wide(outputs["y"])).all():
                break
        chained = local.run("chain", x, steps=steps)
        assert list(chained) == list(outputs)
        for name, expected in outputs.items():
            oracle.assert_same_bits(chained[name], expected)

    check()


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm", "l2_normalize", "dynamic_quantize"])
def test_a_row_gives_the_same_bits_alone_and_among_others(local, op):
    @settings(max_examples=4 if local.name == "triton" else 30)
    @given(st.sampled_from(strategies.WIDTHS[:0:-1]), st.sampled_from(oracle.FLOATS[:3]), st.integers(0, 4))
    def check(width, dtype, row):
        x = values(dtype, (5, width), width)
        x[(row + 1) % 5, 0], x[(row + 2) % 5, -1] = np.nan, np.inf
        together = local.run(op, x)
        for name, alone in local.run(op, x[row : row + 1]).items():
            oracle.assert_same_bits(alone, together[name][row : row + 1])

    check()


def test_the_thread_count_changes_nothing():
    from quantwire_kernels.backends.cpu.backend import CpuBackend
    from quantwire_kernels.engine.engine import Engine
    from quantwire_kernels.engine.sample_calls import sample_calls

    alone, many = Engine(CpuBackend(threads=1)), Engine(CpuBackend(threads=5))
    for call in sample_calls(1301, 1030, "bfloat16").values():
        expected = alone.run(call)[0]
        for name, found in many.run(call)[0].items():
            np.testing.assert_array_equal(found.data, expected[name].data)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_takes_every_dtype_or_says_why_not(local, op, dtype):
    x, example = values(dtype, (2, 4 if op != "per_channel_scale" else 3), positive=True), OPS[op].example
    given = {name: np.float32(value) if name in ("scales", "weight") else value for name, value in example.items()}
    given |= {"bias": np.float32(given["bias"])} if op == "layer_norm" else {}
    given |= {"scale": np.full((2, 1), 128, np.uint8)} if op == "decode_weight" else {}
    for more in [{}, *[{"out_dtype": "float32"}] * ("out_dtype" in OPS[op].model_fields)]:
        with suppress(ArgumentError):
            expected = Local.named("reference").run(op, **given | more | {"x": x})
            for name, found in local.run(op, **given | more | {"x": x}).items():
                np.testing.assert_allclose(oracle.wide(found), oracle.wide(expected[name]), 0.01, 1e-5)
