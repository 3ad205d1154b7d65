import json
import subprocess
import sys

import pytest

from tests.support.backends import ON_GPU
from tests.support.server import ROOT


@pytest.mark.skipif(ON_GPU, reason="the report itself runs these tests there")
@pytest.mark.slow
def test_the_report_runs_at_toy_sizes(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "gpu_report.py", "--toy", "--out", tmp_path], cwd=tmp_path, check=True
    )
    report = json.loads((tmp_path / "gpu-interpreter.json").read_text())
    assert report["tests"]["passed"] and len(report["kernels"]) == 17
    assert report["round_trip_seconds"]["scale"]["median"] > 0 and report["server"]["calls"]
