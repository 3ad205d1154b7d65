"""Calls share a plan whatever their rows and numbers, and a batch's like items share a run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantwire import ArgumentError
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call, sample_calls
from quantwire_protocol.batch import as_batch
from quantwire_protocol.ops import OPS
from tests.support import oracle, strategies
from tests.support.strategies import values

SINGLE_OPS = [name for name in OPS if name != "chain"]


def program_of(engine, call):
    return engine.plan(call).tasks[0].program


def batch_call(op, items, **arguments):
    return make_call(op, **arguments)._replace(items=[make_call("", **item).tensors for item in items])


def assert_as_alone(local, op, items, **arguments):
    """Returns how many items ran in each stack."""
    results = local.engine.run(batch_call(op, items, **arguments))
    for item, outputs in zip(items, results, strict=True):
        alone = local.run(op, **item, **arguments)
        assert list(outputs) == list(alone)
        for name, expected in alone.items():
            oracle.assert_same_bits(outputs[name].to_numpy(), expected)
    return [len(stack.indices) for stack in as_batch(results).stacks]


@pytest.mark.parametrize("width", [7, 130])
def test_a_new_row_count_needs_no_new_plan(local, width):
    first = {label: program_of(local.engine, call) for label, call in sample_calls(300, width, "float16").items()}
    for rows in (129, 1000, 4097):
        for label, call in sample_calls(rows, width, "float16").items():
            assert program_of(local.engine, call) is first[label], label


def test_new_numbers_need_no_new_plan_and_are_the_ones_used(local):
    x, programs = values("float32", (3, 9)), set()
    for scale, bias, zero_point in ((0.5, 2, 1), (0.03, 1e-3, 100), (7, 0.25, 255)):
        steps = [
            {"op": "scale", "scale": scale, "bias": bias},
            {"op": "quantize_linear", "scale": bias, "zero_point": zero_point, "dtype": "uint8"},
        ]
        programs.add(program_of(local.engine, make_call("chain", x=x, steps=steps)))
        scaled = oracle.scale(x, scale=scale, bias=bias)["y"]
        found = local.run("chain", x, steps=steps)
        oracle.assert_matches(found, "quantize_linear", scaled, scale=bias, zero_point=zero_point, dtype="uint8")
    assert len(programs) == 1


@pytest.mark.parametrize(
    ("op", "dtype", "good", "bad", "cause"),
    [
        ("scale", "float32", {"scale": 2}, {"scale": 1e39}, r"scale is 1e\+39"),
        ("scale", "int8", {"scale": 2}, {"scale": 2.5}, "scale 2.5 and bias 0 must be whole"),
        ("dequantize", "int8", {"scale": 2}, {"scale": 1e-50}, "scale holds 1e-50"),
        ("layer_norm", "float32", {"epsilon": 2}, {"epsilon": -2}, "epsilon is -2"),
        ("quantize_linear", "float32", {"scale": 1, "zero_point": 2}, {"scale": 1, "zero_point": 128}, "holds 128"),
        ("quantize_linear", "float32", {"scale": 1, "zero_point": 2}, {"scale": 1, "zero_point": 2.5}, "holds 2.5"),
    ],
)
def test_a_known_plan_still_refuses_a_bad_number(local, op, dtype, good, bad, cause):
    x = values(dtype, (2, 4))
    local(op, x, **good)
    with pytest.raises(ArgumentError, match=cause):
        local(op, x, **bad)


def test_a_known_plan_still_refuses_a_tensor_of_the_wrong_length(local):
    local("dequantize_linear", values("int8", (5, 4)), scale=values("float32", (5, 1)))
    with pytest.raises(ArgumentError, match=r"scale has shape \[5, 1\].*\[6, 4\]"):
        local("dequantize_linear", values("int8", (6, 4)), scale=values("float32", (5, 1)))


def test_plans_are_bounded(local, monkeypatch):
    monkeypatch.setattr("quantwire_kernels.engine.programs.MAX_PROGRAMS", 3)
    engine = Engine(local.engine.backend)
    for width in range(2, 12):
        engine.plan(make_call("scale", x=values("float32", (2, width))))
    assert 0 < len(engine._programs._shared) <= 3


@pytest.mark.parametrize("op", SINGLE_OPS)
def test_a_batch_gives_the_bits_of_its_items_alone(local, op):
    @settings(max_examples=4 if local.is_slow else 60)
    @given(strategies.calls(op), st.lists(st.integers(0, 4), min_size=2, max_size=4), st.data())
    def check(call, counts, data):
        x, arguments = call
        tensors = sorted(name for name, value in arguments.items() if isinstance(value, np.ndarray))
        own = {"x": x} | {name: arguments.pop(name) for name in tensors if data.draw(st.booleans())}
        items = []
        for count in counts:
            chosen = np.arange(count, 2 * count) % len(x) if x.ndim > 1 and len(x) else None
            item = {
                name: each[chosen] if chosen is not None and each.shape[:1] == x.shape[:1] else np.roll(each, count)
                for name, each in own.items()
            }
            try:
                local.run(op, **item, **arguments)
            except ArgumentError:  # These arguments hold only for x's own number of rows.
                item = {name: np.roll(each, count) for name, each in own.items()}
            items.append(item)
        assert_as_alone(local, op, items, **arguments)

    check()


def ragged(dtype, width, counts=(1, 3, 0, 2, 1, 5)):
    return [{"x": values(dtype, (rows, width), seed)} for seed, rows in enumerate(counts)]


@pytest.mark.parametrize(
    ("op", "items", "arguments", "stacks"),
    [
        ("layer_norm", ragged("float32", 40), {"weight": values("float32", 40), "return_stats": True}, [6]),
        ("layer_norm", ragged("float64", 40_000, (1, 2, 1)), {}, [3]),
        ("dynamic_quantize", ragged("float16", 7), {"dtype": "uint4"}, [6]),
        ("l2_normalize", [{"x": values("float32", 33, seed)} for seed in range(5)], {}, [5]),
        ("scale", [{"x": values("float32", (), seed)} for seed in range(3)], {"scale": np.float32([2])}, [3]),
        ("rms_norm", [*ragged("float32", 8), *ragged("float16", 8)][::-1] * 2, {}, [12, 12]),
        (
            "dequantize_linear",
            [item | {"scale": values("float32", (len(item["x"]), 1), 9)} for item in ragged("int4", 5)],
            {},
            [6],
        ),
        (
            "quantize_linear",
            [item | {"scale": np.float32([seed + 1])} for seed, item in enumerate(ragged("float32", 5))],
            {},
            [6],
        ),
        # These would share a scale or a norm, or take another item's rows of an argument.
        ("dynamic_quantize", ragged("float32", 8), {"per_tensor": True}, []),
        ("dynamic_quantize", ragged("float32", 8), {"block_size": [2, 4]}, []),
        ("layer_norm", ragged("float32", 8), {"begin_norm_axis": 0}, []),
        ("layer_norm", [{"x": values("float32", 4, seed)} for seed in range(4)], {"begin_norm_axis": 0}, []),
        (
            "per_channel_scale",
            [{"x": values("float32", 4, seed)} for seed in range(4)],
            {"scales": values("float32", 4), "axis": 0},
            [],
        ),
        (
            "per_channel_scale",
            [{"x": values("float32", (2, 4), seed), "scales": values("float32", 4, seed)} for seed in range(2)],
            {},
            [],
        ),
    ],
)
def test_like_items_run_as_one_where_rows_stand_alone(local, op, items, arguments, stacks):
    assert assert_as_alone(local, op, items, **arguments) == stacks


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ({"x": np.float32([[1, np.nan]])}, "x holds NaN"),
        ({"scale": np.float32([[0]])}, "scale holds 0"),
        ({"x": np.int8([[1, 2]])}, "x is int8"),
    ],
)
def test_the_first_bad_item_is_named(local, spoil, cause):
    good = {"x": np.float32([[1, 2]]), "scale": np.float32([[2]])}
    items = [good, {"x": np.float16([1]), "scale": np.float32([1])}, good, good | spoil, good, good | spoil]
    with pytest.raises(ArgumentError, match=f"^batch item 3: {cause}"):
        local.engine.run(batch_call("quantize_linear", items))


def test_items_that_are_invalid_alone_stay_so_together(local):
    with pytest.raises(ArgumentError, match=r"^batch item 0: begin_norm_axis is 1"):
        local.engine.run(batch_call("layer_norm", [{"x": values("float32", 4)}] * 3, begin_norm_axis=1))
    items, scale = ragged("int8", 1, (1, 0)), values("float32", (1, 1))
    with pytest.raises(ArgumentError, match=r"^batch item 1: scale has shape"):
        local.engine.run(batch_call("dequantize_linear", items, scale=scale, block_size=[1, 2]))
