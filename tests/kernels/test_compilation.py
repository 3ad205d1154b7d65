"""What can be proved of the Triton kernels without a GPU."""

import json
import subprocess
import sys

import pytest

from quantwire_kernels.backends.gpu import backend
from quantwire_kernels.backends.gpu.variant import coverage, specialise
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call, random_array, sample_calls
from quantwire_kernels.engine.warmup import COMMON_DTYPES, warm_calls
from quantwire_kernels.planning.planner import make_plan
from tests.support.backends import make_backend
from tests.support.compile_variants import launches
from tests.support.server import environment


def variants(calls):
    return {launch.variant: label for label, launch in launches(calls, 90)}


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.slow
def test_every_warm_variant_compiles(capability):
    command = [sys.executable, "-m", "tests.support.compile_variants", str(capability)]
    kernels = json.loads(subprocess.check_output(command, env=environment()))
    assert len(kernels) > len(variants(warm_calls()))
    for kernel in kernels:
        assert "i32" not in kernel["offset_types"] and not kernel["narrow_products"], kernel
        assert not kernel["approximations"], kernel
        if kernel["gathers"]:  # It works out an index for each column, and loads single elements.
            continue
        assert not kernel["divisions_by_element"], kernel
        if capability == 90 and kernel["aligned"] and "20001" not in kernel["label"]:
            assert kernel["wide_access"] and not kernel["spilled_bytes"], kernel


@pytest.mark.parametrize("width", [384, 768, 1024, 1536, 2560, 3072, 5120, 7168, 12_288])
def test_common_widths_are_warm_at_any_row_count(width):
    warm = variants(warm_calls())
    for rows, dtype in zip((1, 16, 131), COMMON_DTYPES, strict=True):
        needed = variants(sample_calls(rows, width, dtype).items())
        assert [label for variant, label in needed.items() if variant not in warm] == []


@pytest.mark.parametrize("width", [7, 130, 1000, 20_001])
def test_a_new_row_count_needs_no_new_variant(width):
    first = variants(sample_calls(2, width, "float16").items())
    for rows in (3, 16, 129):
        assert variants(sample_calls(rows, width, "float16").items()).keys() == first.keys()


@pytest.mark.parametrize("width", [7, 384])
def test_a_plan_for_any_row_count_has_the_variants_of_one_for_a_given_count(width):
    engine, calls = Engine(make_backend("reference")), sample_calls(300, width, "float16")
    passes = [pass_ for call in calls.values() for pass_ in engine.plan(call).tasks[0].program.plan.passes]
    assert {specialise(pass_, 90).variant for pass_ in passes if pass_.work == "float32"} == variants(
        calls.items()
    ).keys()


def test_narrow_rows_share_a_program():
    for call in sample_calls(4096, 8, "float32").values():
        for pass_ in make_plan(call).passes:
            if pass_.work == "float32":
                assert coverage(specialise(pass_, 90).variant, pass_.grid(4096)).programs <= 4096 // 32


def test_variants_compiled_on_demand_are_bounded(monkeypatch):
    monkeypatch.setattr(backend, "MAX_VARIANTS_ON_DEMAND", 2)
    engine = Engine(make_backend("triton"))
    calls = [make_call("chain", x=random_array("float32", (4,)), steps=[{"op": "scale"}] * n) for n in (1, 2, 3, 4)]
    for call in calls:
        engine.run(call)
        engine.backend.keeps_every_kernel = False
    assert [engine.backend.load(make_plan(call)).is_ready for call in calls] == [True, False, True, True]
