import json
from pathlib import Path

import numpy as np
from safetensors import safe_open

from tests.support.oracle import assert_same_bits, wide

PATHS = sorted((Path(__file__).parents[1] / "vectors").glob("*.safetensors"))


def check_vector(path, run):
    with safe_open(path, "numpy") as file:
        case = json.loads(file.metadata()["case"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    expected = {name: tensors.pop(name) for name in ("y", "mean", "variance") if name in tensors}
    outputs = run(case["op"], tensors.pop("x"), **tensors, **case["params"])
    assert outputs.keys() == expected.keys()
    for name, want in expected.items():
        tolerance = case.get("tolerances", {}).get(name, case)
        if tolerance["rtol"] == tolerance["atol"] == 0:
            assert_same_bits(outputs[name], want)
        else:
            assert (outputs[name].dtype, outputs[name].shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(wide(outputs[name]), wide(want), tolerance["rtol"], tolerance["atol"])
