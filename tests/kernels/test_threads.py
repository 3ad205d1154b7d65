"""The CPU kernels' helpers."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from quantwire import Client
from quantwire_kernels.backends.cpu.backend import CpuBackend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call, sample_calls
from tests.support.server import running_server, wait_until
from tests.support.strategies import values


def bits(engine, call):
    return [tensor.data.tobytes() for tensor in engine.run(call)[0].values()]


@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(1031, 522, "float32"), (3, 200_002, "float16"), (601, 998, "float64")]
)
def test_the_cpu_gives_the_same_bits_on_any_number_of_threads_and_with_callers_that_compete(rows, width, dtype):
    calls = list(sample_calls(rows, width, dtype).values())
    alone, together = Engine(CpuBackend(1)), Engine(CpuBackend(5))
    expected = [bits(alone, call) for call in calls]
    assert [bits(together, call) for call in calls] == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda call: bits(together, call), calls * 3)) == expected * 3


def test_the_cpu_s_helpers_sleep_once_the_server_is_quiet():
    def is_quiet():
        before = sum(process.cpu_times()[:2])
        time.sleep(0.5)
        return sum(process.cpu_times()[:2]) - before < 0.05

    with running_server("--device", "cpu") as server:
        process = psutil.Process(server.process.pid)
        assert Client(server.url).scale(np.ones(1 << 22, np.float32), 2).min() == 2
        wait_until(is_quiet)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integer_steps_wrap_on_the_cpu(dtype):
    x = values(dtype, 600_001)
    steps = [
        {"op": "scale", "scale": 77, "bias": 5, "x_dtype": dtype},
        {"op": "scale", "scale": 3, "bias": 100, "bias_after_scale": False, "x_dtype": dtype},
    ]
    (outputs,) = Engine(CpuBackend()).run(make_call("chain", x=x, steps=steps))
    assert np.array_equal(outputs["y"].to_numpy(), (x * 77 + 5 + 100) * 3)
