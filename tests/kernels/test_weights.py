"""The ops that encode and decode checkpoints' weights, on every back end."""

import numpy as np
import pytest
from hypothesis import given, settings

from quantwire import ArgumentError
from quantwire_kernels.engine.sample_calls import make_call
from tests.support import oracle, strategies
from tests.support.strategies import FORMATS, values

QUANTIZED = [each for each in FORMATS["encode_weight"] if "float" not in each]


def needed(format):
    return {"format": format} | ({"global_scale": 500} if format == "nvfp4" else {})


@pytest.mark.parametrize(("op", "format"), [(op, each) for op, formats in FORMATS.items() for each in formats])
def test_each_format(local, op, format):
    @settings(max_examples=2 if local.name == "triton" else 25)
    @given(strategies.weight_calls(op, format))
    def check(call):
        x, arguments = call
        oracle.assert_matches(local.run(op, x, **arguments), op, x, **arguments)

    check()


@pytest.mark.parametrize("format", QUANTIZED)
def test_zeros_tiny_values_and_ties(local, format):
    x = np.zeros((4, 128), np.float16)
    x[1], x[2, :4], x[3, :2] = values("float16", 128) * np.float16(1e-6), [-2, 2, 1.75, -0.0], [1.75, 0.3]
    outputs = local.run("encode_weight", x, **needed(format))
    oracle.assert_matches(outputs, "encode_weight", x, **needed(format))
    assert outputs["mean_square_error"][0] == 0


@pytest.mark.parametrize("format", ["w4a16-asym", "nvfp4", "fp8-block"])
def test_rows_too_wide_for_one_tile_that_threads_share(local, format):
    x = values("bfloat16", (1 if local.is_slow else 33, 16_384 + 160))
    oracle.assert_matches(local.run("encode_weight", x, **needed(format)), "encode_weight", x, **needed(format))


@pytest.mark.parametrize("format", FORMATS["encode_weight"])
def test_nan_is_refused(local, format):
    x = values("float32", (2, 32))
    x[1, 17] = np.nan
    with pytest.raises(ArgumentError, match="x holds NaN"):
        local.run("encode_weight", x, **needed(format))


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("place", [(1, 17), 1], ids=["one", "a row"])
def test_an_infinity_is_refused(local, format, place):
    x = values("bfloat16", (2, 32))
    x[place] = np.inf
    with pytest.raises(ArgumentError, match="an infinity"):
        local.run("encode_weight", x, **needed(format))


def test_a_chain_goes_from_one_format_to_another(local):
    codes, scale = values("uint8", (32, 16)), np.full((32, 1), 125, np.uint8)
    steps = [{"op": "decode_weight", "format": "gpt-oss", "scale": scale}, {"op": "encode_weight", "format": "w4a16"}]
    weight = oracle.run("decode_weight", codes, format="gpt-oss", scale=scale)["y"]
    oracle.assert_matches(local.run("chain", codes, steps=steps), "encode_weight", weight, format="w4a16")


WORDS, SCALE = values("int32", (2, 8)), np.ones((2, 8), np.float16)
GPTQ = {"format": "gptq", "scale": SCALE, "zero_point": WORDS[:, :1], "block_size": 8}


@pytest.mark.parametrize(
    ("op", "x", "arguments", "message"),
    [
        ("decode_weight", WORDS, GPTQ | {"group_index": np.arange(16, dtype=np.int32)}, "holds 2; expected 0 to 1"),
        ("decode_weight", WORDS, GPTQ | {"group_index": np.full(16, -1, np.int32)}, "holds -1"),
        ("decode_weight", WORDS, GPTQ | {"scale": SCALE.T}, r"scale is float16 \[8, 2\]; expected .* \[2, 8\]"),
        ("decode_weight", WORDS, GPTQ | {"scale": SCALE * np.nan}, "decodes to NaN"),
        ("decode_weight", WORDS, GPTQ | {"width": 17}, "width is 17"),
        ("decode_weight", WORDS, GPTQ | {"format": "w4a16"}, "w4a16 takes no zero_point"),
        ("decode_weight", SCALE, GPTQ, "gptq is stored as int32"),
        ("encode_weight", SCALE, {"format": "nvfp4"}, "global_scale is missing"),
        ("encode_weight", SCALE, {"format": "nvfp4", "global_scale": 1}, "a multiple of 16"),
        ("encode_weight", SCALE, {"format": "mxfp4", "block_size": 8}, "has blocks of 32"),
        ("encode_weight", SCALE, {"format": "w8a8", "signed_scales": True}, "is for w4a16"),
        ("encode_weight", SCALE[0], {"format": "w8a8"}, "expected a matrix"),
        ("decode_weight", WORDS, {"format": "w8a16", "scale": SCALE[:1, :2]}, r"expected \[2, 1\]"),
    ],
)
def test_refusals(local, op, x, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        local.run(op, x, **arguments)


def test_an_index_that_changes_after_its_check_stays_within_the_scales(local):
    indices = np.int32([-1, 2**31 - 1, -(2**31), 7] * 4)
    plan = local.engine.plan(make_call("decode_weight", x=WORDS, **GPTQ, group_index=indices)).tasks[0].program.plan
    found = local.run_plan(plan, WORDS, SCALE, GPTQ["zero_point"], indices)
    oracle.assert_matches(found, "decode_weight", WORDS, **GPTQ, group_index=indices % 2)
