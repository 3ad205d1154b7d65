"""Runs the manual's examples, and follows its links."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_protocol.ops import OPS
from quantwire_service.settings import Settings
from tests.checkpoints.folders import FLOATS
from tests.support.bodies import fixed_lists
from tests.support.server import ROOT, environment, running_server, write_pipelines

TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        if page != TUTORIAL
        for index, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    ]


@pytest.fixture
def folder(tmp_path):
    """With the files that the examples name."""
    pq.write_table(
        pa.table({"embedding": fixed_lists(np.ones((1000, 8), np.float32))}), tmp_path / "embeddings.parquet"
    )
    (tmp_path / "corpus").mkdir()
    shutil.copy(tmp_path / "embeddings.parquet", tmp_path / "corpus" / "part-0.parquet")
    weights = {"a.weight": torch.ones(576, 256).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(5, 2)}
    save_file(weights, tmp_path / "fp8.safetensors")
    shutil.copytree(FLOATS, tmp_path / "model")
    return tmp_path


def run_python(text, port, names):
    test = doctest.DocTestParser().get_doctest(text.replace(":8000", f":{port}"), names, "", "", 0)
    failed, attempted = doctest.DocTestRunner().run(test, clear_globs=False)
    assert attempted and not failed
    names.update(test.globs)


def run_shell(text, server, folder):
    variables = environment(QUANTWIRE_URL=server.url, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text.replace(":8000", f":{server.port}"), re.M):
        printed = subprocess.check_output(command, shell=True, cwd=folder, env=variables, text=True)
        assert doctest.OutputChecker().check_output(expected.strip(), printed.strip(), doctest.ELLIPSIS), printed


@pytest.mark.parametrize("text", blocks("pycon"))
def test_python(server, qw, text, folder, monkeypatch):
    monkeypatch.chdir(folder)
    run_python(text, server.port, {"np": np, "qw": qw})


@pytest.mark.parametrize("text", blocks("console"))
def test_shell(server, folder, text):
    run_shell(text, server, folder)


def test_the_tutorial_from_top_to_bottom(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        names = {}
        for language, text in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.S | re.M):
            if language == "yaml":
                (tmp_path / "pipelines.yaml").write_text(text)
            elif language == "sh":
                server = stack.enter_context(running_server(*text.split()[1:]))
            else:
                run_python(text, server.port, names) if language == "pycon" else run_shell(text, server, tmp_path)


@pytest.mark.parametrize("op", OPS)
def test_each_op_has_an_example_and_its_dtypes(op):
    manual = (ROOT / "docs" / "ops.md").read_text().partition("### Examples and dtypes")[2]
    assert f"qw.{op}(" in manual and re.search(rf"`{op}`.*\| (.*) \|", manual)[1].replace("`", "") == OPS[op].takes


@pytest.mark.parametrize("text", blocks("yaml"))
def test_pipelines(tmp_path, text):
    assert load_pipelines(write_pipelines(tmp_path, text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_flag_and_metric_is_in_the_manual(server):
    manual = (ROOT / "docs" / "operations.md").read_text()
    flags = [f"--{name}".replace("_", "-") for name in Settings.model_fields]
    metrics = re.findall(r"^# TYPE (quantwire_\w+)", server.http.get("/metrics").text, re.M)
    assert len(metrics) > 5 and [name for name in flags + metrics if f"`{name}`" not in manual] == []


@pytest.mark.slow
def test_the_guide_adds_an_op_that_passes_mypy_and_the_tests(tmp_path):
    for name in ("clients", "kernels", "protocol", "scripts", "service", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for path, code in re.findall(
        r"^```python\n# (\S+\.py)\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text(), re.S | re.M
    ):
        with (tmp_path / path).open("a") as file:
            file.write("\n\n" + code)
    variables = environment(PYTHONPATH="clients:kernels:protocol:service")
    tests = ["pytest", "-q", "-k", "negate and not triton and not cpu", "tests/kernels", "tests/sdk/test_client.py"]
    for command in (["scripts.generate"], ["mypy"], tests):
        subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=variables, check=True)
