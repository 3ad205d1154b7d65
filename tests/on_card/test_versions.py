"""Other cards, and the oldest and newest Triton that the package allows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import ROOT, environment


def run_on_card(*jobs, **variables):
    command = [sys.executable, "-m", "tests.card", "-m", "tests.support.on_card", *jobs]
    subprocess.run(command, env=environment(**variables), check=True)


@pytest.mark.parametrize("capability", ["75", "80", "89", "100"])
def test_the_warm_up_matches_the_reference(capability):
    run_on_card("compare", SIMULATED_CARD=capability)


def test_an_evicted_kernel_is_unloaded_once():
    run_on_card("evict")


@pytest.mark.parametrize("which", ["oldest", "newest"])
def test_other_tritons(which):
    folder = ROOT / ".scratch" / f"triton-{which}"
    assert (folder / "triton").is_dir(), "make test-card installs it"
    run_on_card("evict", "compare", PYTHONPATH=os.pathsep.join([str(folder), environment()["PYTHONPATH"]]))


def test_a_damaged_cache_is_written_anew(tmp_path):
    job = "import numpy, quantwire; assert quantwire.Client.local('cuda').transport.start().backend.name == 'triton'"
    (tmp_path / "job.py").write_text(job)
    command, cache = [sys.executable, "-m", "tests.card", tmp_path / "job.py"], tmp_path / "cache"
    subprocess.run(command, env=environment(TRITON_CACHE_DIR=str(cache)), check=True)
    damaged = [min(cache.glob("*/fused.cubin")), max(cache.glob("*/fused.json"))]
    for path in damaged:
        path.write_bytes(b"")
    subprocess.run(command, env=environment(TRITON_CACHE_DIR=str(cache)), check=True)
    assert all(map(Path.read_bytes, damaged))
