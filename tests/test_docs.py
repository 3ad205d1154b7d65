"""Runs the manual's examples, and follows its links."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_service.settings import Settings
from tests.support.bodies import fixed_lists
from tests.support.server import ROOT, environment, write_pipelines

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    ]


@pytest.mark.parametrize("text", blocks("pycon"))
def test_python(server, qw, text):
    test = doctest.DocTestParser().get_doctest(
        text.replace(":8000", f":{server.port}"), {"np": np, "qw": qw}, "", "", 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize("text", blocks("console"))
def test_shell(server, tmp_path, text):
    pq.write_table(
        pa.table({"embedding": fixed_lists(np.ones((1000, 8), np.float32))}), tmp_path / "embeddings.parquet"
    )
    weights = {"a.weight": torch.ones(576, 256).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(5, 2)}
    save_file(weights, tmp_path / "fp8.safetensors")
    variables = environment(QUANTWIRE_URL=server.url, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for command, expected in re.findall(r"^\$ (.*)\n(.*)", text.replace(":8000", f":{server.port}"), re.M):
        printed = subprocess.check_output(command, shell=True, cwd=tmp_path, env=variables, text=True)
        assert doctest.OutputChecker().check_output(expected, printed.strip(), doctest.ELLIPSIS), printed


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
